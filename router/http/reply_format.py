"""What every reply format has in common, and OpenAI's error object."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from starlette.responses import Response

from protocol.errors import RequestError
from router.generation.delta import Delta
from router.generation.generation import Generation
from router.generation.options import Json

_encode = msgspec.json.Encoder().encode
# JSON leaves these as they are, but clients that use `str.splitlines` end a line at them.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]
# A message may quote what the client sent.
_MAX_MESSAGE_CHARS = 1000


def encode_line(content: Any) -> bytes:
    data = _encode(content)
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS:
            data = data.replace(line_break, escape)
    return data


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % encode_line(content)


def named_event(name: str, content: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode_line(content))


def error_message(error: RequestError) -> str:
    message, half = str(error), _MAX_MESSAGE_CHARS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error_message(error),
            "type": "rate_limit_error" if error.status == 429 else kind,
            "param": error.param,
            "code": error.code,
        }
    }


class ReplyFormat(ABC):
    """Writes one request's reply: `whole`, or else `events` as deltas come and then an ending."""

    # Added to the response, unless the request fails before its first token.
    headers: tuple[tuple[bytes, bytes], ...] = ()

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.traced = False

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json | Response:
        """From one delta for each choice, in any order. Most formats return a JSON object."""

    @abstractmethod
    def events(self, delta: Delta) -> bytes: ...

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        """Call it once there is a token, since a model that was asleep has workers by then."""
        param = self.generation.ignored_param()
        return [*self.headers, *([(b"x-baton-ignored-options", param.encode())] if param else [])]

    def ending(self) -> bytes:
        return b""

    def failure(self, error: RequestError) -> bytes:
        """In place of the ending: a broken stream must not pass for a finished one."""
        return event(error_body(error))

    def rename(self, error: RequestError) -> None:
        """Workers know a grammar, and not which parameter asked for it."""
        param = self.generation.request.grammar_param
        if param is None or error.status != 400:
            return
        if error.param in ("response_format", "tool_choice"):
            error.args = (str(error).replace(error.param, param),)
            error.param = param
        elif error.param is None and error.code is None:
            error.param = param

    def _trace(self, index: int) -> Json:
        """To merge into the object that finishes a choice."""
        if not self.traced:
            return {}
        choice = self.generation.choices[index]
        trace = msgspec.to_builtins(choice.state.trace)
        trace["first_token_ms"] = max(0, choice.first_token_s - self.generation.arrived_s) * 1e3
        return {"baton": {k: round(v, 3) if k.endswith("_ms") else v for k, v in trace.items()}}
