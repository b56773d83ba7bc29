"""The bodies of OpenAI's chat and completion routes: a request, and what only this API has."""

from typing import Any

from msgspec import Struct

from protocol.errors import RequestError
from router.generation.errors import unsupported
from router.generation.options import PositiveTokenCount, Refused, TopCount
from router.generation.request import ChatRequest, CompletionRequest


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChatBody(ChatRequest, kw_only=True):
    stream_options: StreamOptions | None = None
    max_completion_tokens: PositiveTokenCount | None = None
    prompt_logprobs: TopCount | bool | None = None
    return_token_ids: bool | None = None
    modalities: list[str] | None = None
    web_search_options: Any = None
    audio: Refused = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.modalities not in (None, [], ["text"]):
            raise unsupported("modalities", " but for text")
        if self.web_search_options is not None:
            raise unsupported("web_search_options")
        self.max_tokens = self.max_completion_tokens or self.max_tokens


class CompletionBody(CompletionRequest, kw_only=True):
    stream_options: StreamOptions | None = None
    prompt_logprobs: TopCount | bool | None = None
    return_token_ids: bool | None = None


def prompt_top_count(body: ChatBody | CompletionBody) -> int | None:
    """How many alternatives `prompt_logprobs` asks for. Clients send false to ask for nothing."""
    if body.prompt_logprobs is None or body.prompt_logprobs is False:
        return None
    if body.prompt_logprobs is True:
        raise RequestError("prompt_logprobs takes a number from 0 to 20", param="prompt_logprobs")
    if body.stream:
        raise unsupported("prompt_logprobs", " with stream: true")
    return body.prompt_logprobs
