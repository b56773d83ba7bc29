"""A chat request in the model's own dialect: what it is shown, and how its reply is to be read."""

from dataclasses import replace

from msgspec import Struct

from protocol.errors import RequestError
from protocol.worker_pb2 import FEATURE_LARK, Grammar
from router.generation.call_grammars import CallGrammar
from router.generation.catalog import Catalog
from router.generation.grammars import Constraint, call_constraint, read_constraint
from router.generation.messages import for_template, text_of
from router.generation.request import ChatRequest
from router.generation.tools import ToolUse, read_tool_use
from router.settings import ApiSettings
from router.text.chat_template import Conversation
from router.text.codec import Codec
from router.text.dialects import PLAIN_JSON
from router.text.prompt_cache import CacheScope, Prompt
from router.text.replies.calls import Toolset, can_spell
from router.text.replies.model_formats import ModelFormats
from router.text.reply_parser import ReplyShape

_PLAIN_REPLY = ReplyShape()
_ENDING_CHARS = 256
_UNKNOWN_FORMAT = (
    "Baton cannot tell from this model's chat template how the model writes tool calls. Use "
    "tool_choice: required or name a tool, or ask the operator to set api.tool_format or "
    "api.response_template in the cluster's configuration"
)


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
        self._formats = formats = ModelFormats(
            codec, settings.tool_format, settings.reasoning, settings.response_template
        )
        self.tool_format_name = formats.tool_format_name
        self.reasoning_format_name = formats.reasoning_format_name
        # For a reply that is parsed: markers may be special tokens, and the parser must see them.
        self.hidden_from_parser = codec.vocabulary.hidden.difference(formats.marker_tokens.values())

    def tokens(self, request: ChatRequest, limit_tokens: int) -> list[int]:
        conversation = self._conversation(request, read_tool_use(request))
        return self._codec.encode_chat(conversation, limit_tokens)[0].tokens.tolist()

    def build(
        self, request: ChatRequest, limit_tokens: int, scope: CacheScope | None
    ) -> tuple[Prompt, str, ReplyRules]:
        """The prompt's tokens and its text, and how to treat the reply."""
        use, constraint = read_tool_use(request), read_constraint(request)
        encoded, text = self._codec.encode_chat(
            self._conversation(request, use), limit_tokens, scope
        )
        return encoded, text, self._reply_rules(request, text, use, constraint)

    def _reply_rules(
        self, request: ChatRequest, text: str, use: ToolUse | None, constraint: Constraint | None
    ) -> ReplyRules:
        use = use if use and use.callable else None
        shape = self._thought_shape(text, request)
        if use is not None:
            tools = Toolset({each.name: each.parameters for each in use.callable}, use.excluded)
            shape = replace(
                shape, tool_formats=self._formats.tools, tools=tools, one_call=use.one_call
            )
        if constraint is not None or (use and use.required):
            return self._constrained(shape, use, constraint)
        is_strict = use is not None and any(function.strict for function in use.callable)
        if use and is_strict and self._formats.can_hold_strict_tools and self._has_lark():
            grammar = self._call_grammar(shape, use).when_called(shape.tool_formats)
            return ReplyRules(shape, grammar, "tools")
        return ReplyRules(self._unconstrained(shape, use, text, request), None, None)

    def _unconstrained(
        self, shape: ReplyShape, use: ToolUse | None, prompt_text: str, request: ChatRequest
    ) -> ReplyShape | None:
        template = self._formats.template
        if template is not None and (use is None or template.has("call")):
            prefill = template.prefill(prompt_text) if _begins_reply(request) else ""
            return replace(shape, template=template, prefill=prefill)
        if use is not None and not shape.tool_formats:
            raise RequestError(_UNKNOWN_FORMAT, param="tool_choice", code="unsupported_parameter")
        return shape if shape.thought or use else None

    def _constrained(
        self, shape: ReplyShape, use: ToolUse | None, constraint: Constraint | None
    ) -> ReplyRules:
        if use is not None:
            native = shape.tool_formats[0] if shape.tool_formats else PLAIN_JSON
            use = replace(use, one_call=use.one_call or not native.parallel)
            shape = replace(shape, one_call=use.one_call)
            is_native = shape.tool_formats and all(can_spell(native, f.name) for f in use.callable)
            if use.required and is_native and self._has_lark():
                grammar = self._call_grammar(shape, use).forced(native)
                return ReplyRules(shape, grammar, "tool_choice")
            arguments_key = "parameters" if '"parameters"' in native.head else "arguments"
            constraint = call_constraint(use, arguments_key, None if use.required else constraint)
            shape = replace(shape, tool_formats=(PLAIN_JSON,))
        assert constraint is not None
        if shape.thought and isinstance(constraint.rule, dict) and self._has_lark():
            grammar = constraint.grammar_after_thought(
                shape.thought, self._formats.marker_tokens, opened=shape.starts_in_thought
            )
        else:
            # It binds from the first token, so there is no reasoning.
            grammar = constraint.grammar()
            shape = replace(shape, thought=None, starts_in_thought=False)
        return ReplyRules(shape if shape.thought or use else None, grammar, constraint.param)

    def _has_lark(self) -> bool:
        return self._catalog.all_workers_have(FEATURE_LARK)

    def _call_grammar(self, shape: ReplyShape, use: ToolUse) -> CallGrammar:
        tokens = self._formats.marker_tokens
        return CallGrammar(use, shape.thought, tokens, starts_in_thought=shape.starts_in_thought)

    def _thought_shape(self, prompt_text: str, request: ChatRequest) -> ReplyShape:
        thought = self._formats.thought
        if thought is None:
            return _PLAIN_REPLY
        if request.continue_final_message:
            _, opener, rest = text_of(request.messages[-1].content).rpartition(thought.opener)
            if opener and thought.closer not in rest:
                return ReplyShape(thought, starts_in_thought=True)
        ending = prompt_text[-_ENDING_CHARS:].rstrip() if _begins_reply(request) else ""
        # A template turns reasoning off by writing an empty thought.
        if ending.endswith(thought.closer) and not (thought.framing or thought.answer_opener):
            return _PLAIN_REPLY
        return ReplyShape(thought, starts_in_thought=ending.endswith(thought.opener))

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


def _begins_reply(request: ChatRequest) -> bool:
    """If not, the prompt may end with a user's text, which says nothing about the reply."""
    return bool(request.continue_final_message) or request.add_generation_prompt is not False
