"""A client that is light enough to read a whole GPU's tokens on one core."""

from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec


class _Choice(msgspec.Struct):
    text: str


class _Event(msgspec.Struct):
    choices: list[_Choice]


_EVENTS = msgspec.json.Decoder(_Event)


def open_session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


async def stream(
    session: aiohttp.ClientSession, prompt: list[int], max_tokens: int, options: dict[str, Any]
) -> AsyncIterator[int]:
    """How many tokens each event has. Every token of the made-up tokeniser is one word."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 1} | options
    tokens = 0
    async with session.post(
        "/v1/completions", json=body | {"stream": True, "ignore_eos": True}
    ) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                count = len(_EVENTS.decode(line[6:]).choices[0].text.split())
                tokens += count
                yield count
    # An end-of-sequence token, which a draw may happen on, has no text.
    if not max_tokens - 3 <= tokens <= max_tokens:
        raise RuntimeError(f"a reply had {tokens} tokens, not {max_tokens}")
