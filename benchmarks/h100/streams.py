"""A client that is light enough to read a whole GPU's tokens on one core."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec


class _Choice(msgspec.Struct):
    text: str


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


_EVENTS = msgspec.json.Decoder(_Event)
_COMMON_FIELDS = {
    "temperature": 1,
    "ignore_eos": True,
    "stream": True,
    "stream_options": {"include_usage": True},
}


def open_session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


async def stream(
    session: aiohttp.ClientSession, prompt: list[int], max_tokens: int, options: dict[str, Any]
) -> AsyncIterator[int]:
    """How many characters each event has. Raises unless the reply has `max_tokens` tokens."""
    body = {"prompt": prompt, "max_tokens": max_tokens} | _COMMON_FIELDS | options
    usage = None
    async with session.post("/v1/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = _EVENTS.decode(line[6:])
                usage = event.usage
                for choice in event.choices:
                    yield len(choice.text)
    if usage != _Usage(max_tokens):
        raise RuntimeError(f"a reply of {max_tokens} tokens ended with {usage}")
