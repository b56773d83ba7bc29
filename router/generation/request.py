"""The two requests that `ServedModel.generate` takes. Every protocol translates to one of them.

Their fields have the names that vLLM's users know, so that OpenAI's bodies can extend them and be
decoded with no copy.
"""

from typing import Annotated, Any, ClassVar, Literal, cast

from msgspec import Meta

from protocol.errors import RequestError
from router.generation.messages import Message
from router.generation.options import (
    Json,
    Options,
    PositiveTokenCount,
    Refused,
    TokenCount,
    TopCount,
)
from router.generation.retention import CacheWish, openai_wish

MAX_TOOLS = 1024
# Prompts times `n`.
MAX_CHOICES = 512

# Tools reach the template as they were sent, as even the order of their keys is in the prompt.
ToolList = Annotated[list[Json], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | Json | None


class ChatOptions(Options, kw_only=True):
    tools: ToolList | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    top_logprobs: TopCount | None = None
    chat_template_kwargs: Json | None = None
    chat_template: Refused = None
    prompt_cache_retention: Annotated[Any, Meta(description="24h keeps the prompt cached.")] = None


class ChatRequest(ChatOptions, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: PositiveTokenCount | None = None
    logprobs: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Json] | None = None
    # What `tools` and `tool_choice` used to be.
    functions: ToolList | None = None
    function_call: Literal["none", "auto"] | Json | None = None
    echo: Refused = None

    # If so, a `max_tokens` that does not fit is no error, and the reply may fill the context.
    stops_at_context_end: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: true", param="top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message needs add_generation_prompt: false"
            raise RequestError(message, param="continue_final_message")

    def cache_wish(self) -> CacheWish | None:
        return openai_wish(self.prompt_cache_retention)


class CompletionRequest(Options, kw_only=True):
    prompt: str | list[TokenCount | str | list[TokenCount]]
    max_tokens: TokenCount | None = None
    logprobs: TopCount | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    suffix: Refused = None
    prompt_embeds: Refused = None

    has_raw_prompt: ClassVar[bool] = True

    # OpenAI's default on /v1/completions. A chat reply may fill the context.
    default_max_tokens: ClassVar[int] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens can be 0 only with echo", param="max_tokens")

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        kinds = set(map(type, self.prompt))
        if kinds <= {int}:
            return [cast(list[int], self.prompt)]
        if int in kinds:
            raise RequestError("the prompt mixes token ids with prompts", param="prompt")
        if len(self.prompt) * (self.n or 1) > MAX_CHOICES:
            raise RequestError(f"prompts times n is above {MAX_CHOICES}", param="prompt")
        return cast(list[str | list[int]], self.prompt)
