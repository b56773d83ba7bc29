"""Sends one request of a workload to an OpenAI endpoint, and times its stream."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from cluster.tools.traffic.request import Outcome, Request
from worker.engines.sim.words import WORDS

# Past the special tokens at the start of most vocabularies, and within the smallest.
_TOKEN_IDS = range(110, 500)
_ERROR_CHARS = 160
_TEXT_KEYS = ("content", "reasoning_content", "reasoning", "tool_calls")
# Only these events are parsed after the first token, so that the client keeps up with a cluster.
_TELLING = (b'_tokens"', b'"error"', b'"baton"')


@dataclass(frozen=True)
class Endpoint:
    # Ends in /v1.
    url: str
    model: str
    # Prompts as token ids, to /completions, and not as common words, to /chat/completions.
    token_ids: bool


class Client:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self._session = session
        self._endpoint = endpoint
        # New text for each client, or a run would find the last one's prompts cached.
        self._salt = random.getrandbits(64)

    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode(self._body(request))

    async def send(self, request: Request, body: bytes | None = None) -> Outcome:
        """`body` is from `encode`, for a caller that has no time to write prompts as it sends."""
        path = "completions" if self._endpoint.token_ids else "chat/completions"
        body = body or self.encode(request)
        clock = asyncio.get_running_loop().time
        outcome = Outcome(clock())
        try:
            async with self._session.post(f"{self._endpoint.url}/{path}", data=body) as response:
                if response.status == 200:
                    await _read_stream(response.content, outcome)
                else:
                    is_refusal = response.status < 500 or response.status == 503
                    outcome.status = "rejected" if is_refusal else "failed"
                    outcome.error = f"HTTP {response.status}: {await error_message(response)}"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            outcome.error = type(error).__name__
        except (ValueError, LookupError, TypeError, AttributeError):
            outcome.error = "the reply is not an OpenAI stream"
        outcome.ended_s = clock()
        if outcome.status == "completed" and outcome.output_tokens != request.output_tokens:
            outcome.error = (
                "the reply's length differs from max_tokens; does the server honour ignore_eos?"
            )
        return outcome

    def _body(self, request: Request) -> dict[str, Any]:
        units = _TOKEN_IDS if self._endpoint.token_ids else WORDS
        prompt: list[Any] = []
        for text_id, tokens in request.parts:
            prompt += random.Random(self._salt + text_id).choices(units, k=tokens)
        content: dict[str, Any] = (
            {"prompt": prompt}
            if self._endpoint.token_ids
            else {"messages": [{"role": "user", "content": " ".join(prompt)}]}
        )
        return content | {
            "model": self._endpoint.model,
            "max_tokens": request.output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }


async def _read_stream(lines: aiohttp.StreamReader, outcome: Outcome) -> None:
    clock = asyncio.get_running_loop().time
    async for line in lines:
        is_telling = not outcome.first_token_s or any(each in line for each in _TELLING)
        if not is_telling or not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        event = msgspec.json.decode(line[5:])
        if event.get("error"):
            outcome.error = _message_of(event)
            return
        if not outcome.first_token_s and any(map(_has_token, event.get("choices") or [])):
            outcome.first_token_s = clock()
        if trace := event.get("baton"):
            outcome.was_split = trace["prefill_worker"] is not None
        if usage := event.get("usage"):
            outcome.prompt_tokens = int(usage["prompt_tokens"])
            outcome.output_tokens = int(usage["completion_tokens"])
            details = usage.get("prompt_tokens_details") or {}
            outcome.cached_tokens = int(details.get("cached_tokens") or 0)
    if outcome.first_token_s and outcome.output_tokens:
        outcome.status = "completed"
    else:
        outcome.error = "the stream ended without usage"


def _has_token(choice: dict[str, Any]) -> bool:
    """Some servers send the role alone, before they have computed anything."""
    delta = choice.get("delta") or {}
    return bool(
        choice.get("text") or choice.get("finish_reason") or any(map(delta.get, _TEXT_KEYS))
    )


async def error_message(response: aiohttp.ClientResponse) -> str:
    try:
        return _message_of(msgspec.json.decode(await response.content.read(1 << 16)))
    except (ValueError, AttributeError):
        return _printable(response.reason or "")


def _message_of(document: dict[str, Any]) -> str:
    """Its code, if it has one, so that errors of one kind are counted together."""
    error = document.get("error") or document
    if not isinstance(error, dict):
        return _printable(str(error))
    code = error.get("code")
    return _printable(code if isinstance(code, str) else str(error.get("message") or error))


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text[:_ERROR_CHARS])
