"""A client that is light enough to read a whole GPU's tokens on one core."""

from collections.abc import AsyncIterator

import aiohttp
import msgspec

from benchmarks.llama_8b import random_prompt


def open_session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )


async def stream(
    session: aiohttp.ClientSession, prompt_tokens: int, max_tokens: int
) -> AsyncIterator[int]:
    """How many tokens each event has. Every token of the made-up tokeniser is one word."""
    body = {"prompt": random_prompt(prompt_tokens), "max_tokens": max_tokens, "temperature": 1}
    tokens = 0
    async with session.post(
        "/v1/completions", json=body | {"stream": True, "ignore_eos": True}
    ) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                count = len(msgspec.json.decode(line[6:])["choices"][0]["text"].split())
                tokens += count
                yield count
    # An end-of-sequence token, which a draw may happen on, has no text.
    if not max_tokens - 3 <= tokens <= max_tokens:
        raise RuntimeError(f"a reply had {tokens} tokens, not {max_tokens}")
