"""OpenAI's reply formats, whole and streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from protocol.errors import RequestError
from router.generation import Piece
from router.job import Job
from router.text.codec import Codec

Json = dict[str, Any]
# JSON has no infinity; this is what OpenAI gives for an impossible token.
_LEAST_LOGPROB = -9999.0


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": str(error),
            "type": "rate_limit_error" if error.status == 429 else kind,
            "param": error.param,
            "code": error.code,
        }
    }


class ReplyFormat(ABC):
    """The formats of one reply."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, codec: Codec, model: str, *, trace: bool) -> None:
        self._job = job
        self._codec = codec
        self._trace = trace
        self._wants_logprobs = job.template.sampling.HasField("top_logprobs")
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, piece: Piece) -> Json:
        reply = self._reply(piece, self._whole_content(piece.text))
        return reply | {"object": self.whole_object, "usage": self._usage()}

    def chunk(self, piece: Piece, *, first: bool) -> Json:
        return self._reply(piece, self._chunk_content(piece.text, first))

    def usage_chunk(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_content(self, text: str, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...

    def _reply(self, piece: Piece, content: Json) -> Json:
        choice = {
            "index": 0,
            **content,
            "logprobs": self._logprobs(piece) if self._wants_logprobs else None,
            "finish_reason": piece.finish_reason,
        }
        reply: Json = {**self._head, "choices": [choice]}
        if self._trace and piece.finish_reason:
            trace = msgspec.to_builtins(self._job.trace)
            reply["baton"] = {k: round(v, 3) if k.endswith("_ms") else v for k, v in trace.items()}
        return reply

    def _usage(self) -> Json:
        prompt_tokens, completion_tokens = (
            self._job.template.prompt_tokens,
            len(self._job.generated),
        )
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._job.cached_tokens},
        }


class ChatFormat(ReplyFormat):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_content(self, text: str, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def _logprobs(self, piece: Piece) -> Json:
        content = [
            self._entry(token, each.logprob)
            | {"top_logprobs": list(map(self._entry, each.top_token_ids, each.top_logprobs))}
            for token, each in piece.logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._codec.token_text(token)
        # Part of a character has no text, and we cannot recover its bytes from that.
        data = None if "\N{REPLACEMENT CHARACTER}" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


class CompletionFormat(ReplyFormat):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _text_offset = 0

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_content(self, text: str, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Json:
        text_of = self._codec.token_text
        tokens = [text_of(token) for token, _ in piece.logprobs]
        offsets = []
        for text in tokens:
            offsets.append(self._text_offset)
            self._text_offset += len(text)
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [max(each.logprob, _LEAST_LOGPROB) for _, each in piece.logprobs],
            "top_logprobs": [
                {
                    text_of(token): max(logprob, _LEAST_LOGPROB)
                    for token, logprob in zip(each.top_token_ids, each.top_logprobs, strict=True)
                }
                for _, each in piece.logprobs
            ],
        }
