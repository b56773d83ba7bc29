"""How one model's replies are read: its formats, given the operator's settings."""

from typing import Any

from protocol.errors import SetupError
from router.text.codec import Codec
from router.text.dialects import TOOL_FORMAT_NAMES
from router.text.replies.proof import choose_formats
from router.text.replies.response_template import ResponseTemplate

_BY_TEMPLATE = "response_template"
_MARKER_STARTS = "<[]\N{FULLWIDTH VERTICAL LINE}"


class ModelFormats:
    def __init__(
        self, codec: Codec, tool_format: str, reasoning: str, operators_template: Any = None
    ) -> None:
        tokenizer = codec.tokenizer
        template = ResponseTemplate(operators_template) if operators_template else None
        published = codec.chat_template.response_template
        # A format that the operator names overrides what the model's own files say.
        if published and not operators_template and tool_format == reasoning == "auto":
            try:
                template = ResponseTemplate(published)
            except ValueError as error:
                raise SetupError(
                    f"in the model's tokenizer_config.json, {error}. To do without it, set "
                    "api.tool_format or api.response_template"
                ) from None
        chosen = choose_formats(
            codec.chat_template,
            [tokenizer.id_to_token(token) or "" for token in codec.eos_token_ids],
            tool_format=tool_format,
            reasoning=reasoning,
            response_template=template,
        )
        self.tools, self.thought = chosen.tools, chosen.thought
        self.tool_format_name = self.tools[0].name if self.tools else None
        self.can_hold_strict_tools = bool(self.tools) and chosen.agree_with_template
        # A known format is preferred, since it streams arguments and tolerates more slips.
        is_known = chosen.agree_with_template and self.tool_format_name in TOOL_FORMAT_NAMES
        # If there is one, it reads every reply that no grammar constrains.
        self.template = None if is_known and not operators_template else template
        self.reasoning_format_name = self.thought.name if self.thought else None
        spelling = repr((self.tools, self.thought))
        if self.template is not None:
            spelling += self.template.spelling
            if self.template.has("call"):
                self.tool_format_name = _BY_TEMPLATE
            if self.template.has("reasoning"):
                self.reasoning_format_name = _BY_TEMPLATE
        # The tokens of their own that the formats' markers have. Some tokenisers also add words.
        self.marker_tokens: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.content in spelling
            and (token.special or (len(token.content) > 2 and token.content[0] in _MARKER_STARTS))
        }
