"""A chat request in the model's own dialect: what it is shown, and how its reply is to be read."""

from dataclasses import replace

from msgspec import Struct

from protocol.errors import RequestError
from protocol.worker_pb2 import FEATURE_LARK, Grammar
from router.generation.catalog import Catalog
from router.generation.grammars import Constraint, call_constraint, read_constraint
from router.generation.messages import for_template, text_of
from router.generation.request import ChatRequest
from router.generation.tools import ToolUse, read_tool_use
from router.settings import ApiSettings
from router.text.chat_template import Conversation
from router.text.codec import Codec
from router.text.dialects import (
    HERMES,
    PLAIN_JSON,
    find_thought_tags,
    find_tool_format,
)
from router.text.prompt_cache import CacheScope, Prompt
from router.text.reply_parser import ReplyShape

_PLAIN_REPLY = ReplyShape()


class ReplyRules(Struct, frozen=True):
    """What constrains a reply, and how it is to be parsed."""

    # None if the whole reply is content.
    shape: ReplyShape | None
    grammar: Grammar | None
    grammar_param: str | None


class ChatPrompts:
    def __init__(self, codec: Codec, catalog: Catalog, settings: ApiSettings) -> None:
        self._codec = codec
        self._catalog = catalog
        self._tool_format = find_tool_format(codec.chat_template, settings.tool_format)
        self._thought_tags = find_thought_tags(codec.chat_template, settings.reasoning)
        markers = list(self._tool_format.markers) if self._tool_format else []
        if tags := self._thought_tags:
            markers += [tags.opener, tags.closer]
        # For a reply that is parsed: these may be special tokens, and the parser must see them.
        self.hidden_from_parser = codec.vocabulary.hidden.difference(
            map(codec.tokenizer.token_to_id, markers)
        )

    def tokens(self, request: ChatRequest, limit_tokens: int) -> list[int]:
        conversation = self._conversation(request, read_tool_use(request))
        return self._codec.encode_chat(conversation, limit_tokens)[0].tokens.tolist()

    def build(
        self, request: ChatRequest, limit_tokens: int, scope: CacheScope | None
    ) -> tuple[Prompt, ReplyRules]:
        use, constraint = read_tool_use(request), read_constraint(request)
        encoded, text = self._codec.encode_chat(
            self._conversation(request, use), limit_tokens, scope
        )
        return encoded, self._rules(self._thought_shape(text, request), use, constraint)

    def _rules(
        self, shape: ReplyShape, use: ToolUse | None, constraint: Constraint | None
    ) -> ReplyRules:
        if use is not None and use.callable:
            tool_format = self._tool_format
            if use.required or constraint is not None:
                native = tool_format or HERMES
                use = replace(use, one_call=use.one_call or not native.parallel)
                answer = None if use.required else constraint
                constraint = call_constraint(use, native.arguments_key, answer)
                tool_format = PLAIN_JSON
            elif tool_format is None:
                raise RequestError(
                    "this model writes tool calls in a format that is not known here; "
                    "use tool_choice: required, or name a tool",
                    param="tool_choice",
                    code="unsupported_parameter",
                )
            tools = {function.name: function.parameters for function in use.callable}
            shape = replace(
                shape,
                tool_format=tool_format,
                tools=tools,
                one_call=use.one_call,
                excluded=use.excluded,
            )
        grammar = None
        if constraint is not None:
            is_schema = isinstance(constraint.rule, dict)
            if shape.thought and is_schema and self._catalog.all_workers_have(FEATURE_LARK):
                grammar = constraint.grammar_after_thought(
                    shape.thought, self._codec.tokenizer, opened=shape.starts_in_thought
                )
            else:
                # It binds from the first token, so there is no reasoning.
                grammar = constraint.grammar()
                shape = replace(shape, thought=None, starts_in_thought=False)
        is_parsed = shape.thought or shape.tool_format
        param = constraint.param if constraint else None
        return ReplyRules(shape if is_parsed else None, grammar, param)

    def _thought_shape(self, prompt_text: str, request: ChatRequest) -> ReplyShape:
        tags = self._thought_tags
        if tags is None:
            return _PLAIN_REPLY
        if request.continue_final_message:
            _, opener, rest = text_of(request.messages[-1].content).rpartition(tags.opener)
            if opener and tags.closer not in rest:
                return ReplyShape(tags, starts_in_thought=True)
        ending = prompt_text[-100:].rstrip()
        # A template turns reasoning off by writing an empty thought.
        if ending.endswith(tags.closer):
            return _PLAIN_REPLY
        return ReplyShape(tags, starts_in_thought=ending.endswith(tags.opener))

    def _conversation(self, request: ChatRequest, use: ToolUse | None) -> Conversation:
        variables: dict[str, object] = {}
        if effort := request.reasoning_effort:
            variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if request.documents:
            variables["documents"] = request.documents
        continues = bool(request.continue_final_message)
        conversation = Conversation(
            for_template(request.messages),
            use.offered if use else None,
            variables | (request.chat_template_kwargs or {}),
            add_generation_prompt=request.add_generation_prompt is not False and not continues,
            continue_final_message=continues,
        )
        return self._codec.message_fitter.fit(conversation)
