"""Output tokens a second under a closed loop, as HTTP clients read them.

A fixed number of streams each start again as they end. The first ones begin part-way through their
replies, so that the mix of prompts and streams is soon near the steady one. The window then lasts
until its tokens agree with its prompts, so that it has both kinds of work in their true mix.
"""

import asyncio
import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from benchmarks.h100.streams import open_session, stream
from benchmarks.llama_8b import random_prompt

_MIN_WINDOW_S = 3
# In rounds, of which each is as many requests as there are streams.
_WARM_UP_ROUNDS, _MIN_ROUNDS, _MAX_ROUNDS = 1.15, 0.5, 2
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
    tokens: int = 0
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
            is_first = True
            async for count in stream(session, prompt, load.max_tokens - skipped, load.options):
                progress.tokens += count
                if is_first:
                    progress.prompts += 1
                    progress.first_token.set()
                is_first = False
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
    began_s, tokens_before, prompts_before = time.perf_counter(), progress.tokens, progress.prompts
    while True:
        await progress.next_prompt()
        seconds = time.perf_counter() - began_s
        tokens, prompts = progress.tokens - tokens_before, progress.prompts - prompts_before
        agree = abs(tokens / (prompts * load.max_tokens) - 1) <= _AGREEMENT
        rounds = _MIN_ROUNDS if agree else _MAX_ROUNDS
        if seconds >= _MIN_WINDOW_S and prompts >= rounds * load.streams:
            return {
                "tokens_per_s": round(tokens / seconds),
                "window_s": round(seconds, 1),
                "output_tokens_per_prompt": round(tokens / prompts),
            }
