"""Renders a conversation with the model's own template, as transformers would."""

import json
import secrets
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from protocol.errors import RequestError, SetupError
from protocol.model import read_model_json
from protocol.text_file import decode_text
from protocol.tokenizer_conversion import TEKKEN_FILE

# The space shows whether the template trims a message.
_END_MARK = f"{secrets.token_hex(8)} "
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0"))
# Mistral's own format has no tokenizer_config.json to name them.
_TEKKEN_TOKENS: dict[str, Any] = {"bos_token": "<s>", "eos_token": "</s>"}

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Conversation:
    """All that a template is given. Messages and tools have the shapes that transformers uses."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    # Leave the last message open, for the model to go on with.
    continue_final_message: bool = False


class ChatTemplate:
    def __init__(self, folder: Path, source: str | None = None) -> None:
        """`source` is a template to use in place of those in the folder."""
        config = dict(_TEKKEN_TOKENS) if (folder / TEKKEN_FILE).exists() else {}
        config |= read_model_json(folder / "special_tokens_map.json", required=False)
        config |= read_model_json(folder / "tokenizer_config.json", required=False)
        self.special_tokens = _special_tokens(config)
        sources = {"default": source} if source else _template_sources(folder, config)
        self.response_template = config.get("response_template")
        # Of the template that renders tools, which tells most about what the model writes.
        self.source = sources.get("tool_use") or sources.get("default", "")
        self._default = _compile(sources.get("default"))
        self._for_tools = _compile(sources.get("tool_use")) or self._default
        variables = find_undeclared_variables(_environment().parse(self.source))
        self.takes_tools = "tools" in variables
        self.takes_messages = "messages" in variables

    def render(self, conversation: Conversation) -> str:
        if not conversation.continue_final_message:
            return self._render(conversation, conversation.messages)
        *earlier, last = conversation.messages
        marked = last | {"content": _with_end_mark(last["content"])}
        text, mark, rest = self._render(conversation, [*earlier, marked]).rpartition(_END_MARK[:-1])
        if not mark:
            message = "the model's chat template leaves out the last message"
            raise RequestError(message, param="continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()

    def _render(self, conversation: Conversation, messages: list[Message]) -> str:
        template = self._for_tools if conversation.tools else self._default
        if template is None:
            message = (
                "this model has no chat template; use /v1/completions, "
                "or serve the model with --chat-template FILE"
            )
            raise RequestError(message, param="messages")
        ours = {
            "messages": messages,
            "tools": conversation.tools,
            "add_generation_prompt": conversation.add_generation_prompt,
            **self.special_tokens,
        }
        if taken := ours.keys() & conversation.variables.keys():
            message = f"chat_template_kwargs cannot set {min(taken)}"
            raise RequestError(message, param="chat_template_kwargs")
        try:
            return template.render({"documents": None, **conversation.variables, **ours})
        except Exception as error:  # a template is a program, and these messages broke it
            raise RequestError(
                f"the model's chat template refused the messages: {error}", param="messages"
            ) from None


def _with_end_mark(content: str | list[dict[str, str]] | None) -> str | list[dict[str, str]]:
    if isinstance(content, list):
        return [*content[:-1], content[-1] | {"text": content[-1]["text"] + _END_MARK}]
    return (content or "") + _END_MARK


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _template_sources(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (file := folder / "chat_template.jinja").exists():
        files["default"] = file
    if files:
        return {name: decode_text(file, file.read_bytes()) for name, file in files.items()}
    # Multimodal checkpoints keep it with their processor's files.
    stated = config.get("chat_template") or read_model_json(
        folder / "chat_template.json", required=False
    ).get("chat_template")
    try:
        source = msgspec.convert(stated, str | list[_NamedTemplate] | dict[str, str] | None)
    except msgspec.ValidationError as error:
        raise SetupError(
            f"the chat_template of the model in {folder} is invalid: {error}"
        ) from None
    if isinstance(source, list):
        return {each.name: each.template for each in source}
    return {"default": source} if isinstance(source, str) else source or {}


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def _compile(source: str | None) -> jinja2.Template | None:
    try:
        template = _environment().from_string(source) if source else None
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"the chat template is broken at line {error.lineno}: {error}") from None
    if template is not None:
        # Each rendering copies them, which from Jinja's own ChainMap is most of a short one's time.
        template.globals = dict(template.globals)
    return template


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The same, but quick for `message.role` and `loop.last`, of which a template has many."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _environment() -> jinja2.Environment:
    # Sandboxed, because the template comes with the model.
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Marks the assistant's text for training; here it only has to let its body through."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
