"""The bodies of OpenAI's two completion requests. Null means absent; unknown fields are ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from protocol.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024

TokenCount = Annotated[int, Meta(ge=0, le=1 << 30)]
PositiveTokenCount = Annotated[int, Meta(ge=1, le=1 << 30)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: PositiveTokenCount | None = None
    min_tokens: TokenCount | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    # Both 0 and -1 are in use for "all".
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[TokenCount], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    logit_bias: dict[TokenCount, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    # These would change the reply, so they are read in order to be refused.
    n: Any = None
    best_of: Any = None
    min_p: Any = None
    echo: Any = None
    suffix: Any = None
    tools: Any = None
    functions: Any = None
    chat_template_kwargs: Any = None

    def __post_init__(self) -> None:
        for name, harmless in _NOT_SUPPORTED.items():
            if getattr(self, name) not in (None, harmless):
                message = f"{name} is not supported"
                raise RequestError(message, param=name, code="unsupported_parameter")

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


_NOT_SUPPORTED: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "min_p": 0,
    "echo": False,
    "suffix": "",
    "tools": [],
    "functions": [],
    "chat_template_kwargs": {},
}


class TextPart(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        return {
            # Templates know OpenAI's developer role by its older name.
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        } | ({"name": self.name} if self.name else {})


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: PositiveTokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None


class CompletionBody(Body, kw_only=True):
    prompt: str | list[TokenCount | str | list[TokenCount]]
    logprobs: TopCount | None = None

    def single_prompt(self) -> str | list[int]:
        prompt = self.prompt
        if isinstance(prompt, str):
            return prompt
        tokens = [each for each in prompt if isinstance(each, int)]
        if len(tokens) == len(prompt):
            return tokens
        if len(prompt) == 1 and not isinstance(prompt[0], int):
            return prompt[0]
        raise RequestError("send one prompt in each request", param="prompt")


B = TypeVar("B", bound=Body)


def parse_body(data: bytes, kind: type[B]) -> B:
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError as error:
        named = re.search(r"at `\$\.(\w+)|missing required field `(\w+)`$", str(error))
        param = (named[1] or named[2]) if named else None
        raise RequestError(str(error).replace("`$.", "`"), param=param) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
