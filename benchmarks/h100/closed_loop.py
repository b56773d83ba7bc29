"""Output tokens a second under a closed loop, as HTTP clients read them.

A fixed number of streams each start again as they end. The first ones begin part-way through their
replies, so that the mix of prompts and streams is soon near the steady one. The window then lasts
until its tokens agree with its prompts, so that it has both kinds of work in their true mix.

An event does not say how many tokens it has. The window's characters are therefore counted, and
divided by the characters per token of all finished replies, whose tokens the server has counted.
"""

import asyncio
import itertools
import statistics
import time
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.h100.streams import open_session, stream
from benchmarks.llama_8b import random_prompt

_MIN_WINDOW_S = 3
# In rounds, of which each is as many requests as there are streams.
_WARM_UP_ROUNDS, _MIN_ROUNDS, _MAX_ROUNDS = 1.15, 0.5, 5
_AGREEMENT = 0.02


@dataclass(frozen=True)
class Load:
    prompt_tokens: int
    max_tokens: int
    streams: int
    # Each prompt follows one of `prefixes` texts of this length.
    shared_tokens: int = 0
    prefixes: int = 1
    # More fields of each request's body.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Progress:
    characters: int = 0
    finished_characters: int = 0
    finished_tokens: int = 0
    # Of each finished reply, the mean time between its tokens. In a short window with many streams
    # these overstate the TPOT, as most replies also waited for the first burst of prompts.
    tpots_s: list[float] = field(default_factory=list)
    # Requests that have had their first token.
    prompts: int = 0
    first_token: asyncio.Event = field(default_factory=asyncio.Event)

    async def next_prompt(self) -> None:
        self.first_token.clear()
        await self.first_token.wait()


async def run_load(url: str, load: Load) -> dict:
    progress = _Progress()
    prefixes = [random_prompt(load.shared_tokens) for _ in range(load.prefixes)]

    async def keep_streaming(prefix: list[int], skipped: int) -> None:
        while True:
            prompt = prefix + random_prompt(load.prompt_tokens + skipped)
            tokens, characters, first_s = load.max_tokens - skipped, 0, None
            async for count in stream(session, prompt, tokens, load.options):
                if first_s is None:
                    first_s = time.perf_counter()
                    progress.prompts += 1
                    progress.first_token.set()
                characters += count
                progress.characters += count
            progress.finished_characters += characters
            progress.finished_tokens += tokens
            progress.tpots_s.append((time.perf_counter() - first_s) / max(1, tokens - 1))
            skipped = 0

    async with open_session(url) as session, asyncio.TaskGroup() as group:
        # The prompts of short replies take so long that they spread their streams by themselves.
        spread = load.max_tokens if 4 * load.max_tokens >= load.prompt_tokens else 0
        tasks = [
            group.create_task(keep_streaming(prefix, number * spread // load.streams))
            for number, prefix in zip(range(load.streams), itertools.cycle(prefixes))
        ]
        figures = await _measure_window(progress, load)
        for task in tasks:
            task.cancel()
    return figures


async def _measure_window(progress: _Progress, load: Load) -> dict:
    while progress.prompts < _WARM_UP_ROUNDS * load.streams:
        await progress.next_prompt()
    began_s, before = time.perf_counter(), replace(progress)
    progress.tpots_s.clear()
    while True:
        await progress.next_prompt()
        seconds = time.perf_counter() - began_s
        prompts = progress.prompts - before.prompts
        characters = progress.characters - before.characters
        tokens = characters * progress.finished_tokens / progress.finished_characters
        agree = abs(tokens / (prompts * load.max_tokens) - 1) <= _AGREEMENT
        rounds = _MIN_ROUNDS if agree else _MAX_ROUNDS
        if seconds >= _MIN_WINDOW_S and prompts >= rounds * load.streams:
            return {
                "tokens_per_s": round(tokens / seconds),
                "median_tpot_ms": round(1e3 * statistics.median(progress.tpots_s), 2),
                "window_s": round(seconds, 1),
                "output_tokens_per_prompt": round(tokens / prompts),
            }
