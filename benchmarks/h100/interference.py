"""The gaps between streams' tokens while long prompts arrive, split and unsplit on one GPU.

Two workers on one GPU take turns in time slices, so this shows that a split bounds the gaps. It
cannot show what a second GPU would gain.
"""

import asyncio
import time
from itertools import pairwise

import numpy as np

from benchmarks.h100.streams import open_session, stream
from benchmarks.llama_8b import live_cluster, random_prompt

LAYOUTS = {"split": {"router": {"split": "always"}}, "unsplit": {"pools": {"decode": {}}}}
STREAMS, STREAM_TOKENS = 32, 1000
LONG_PROMPT_TOKENS, LONG_PROMPT_GAP_S = 8000, 0.7


async def token_gaps_ms(url: str) -> dict[str, float]:
    async def times_s(prompt_tokens: int, max_tokens: int) -> list[float]:
        events = stream(session, random_prompt(prompt_tokens), max_tokens, {})
        return [time.perf_counter() async for _ in events]

    async with open_session(url) as session:
        streams = asyncio.gather(*(times_s(256, STREAM_TOKENS) for _ in range(STREAMS)))
        await asyncio.sleep(1)
        began_s = time.perf_counter()
        while not streams.done():
            await asyncio.gather(times_s(LONG_PROMPT_TOKENS, 4), asyncio.sleep(LONG_PROMPT_GAP_S))
    gaps_ms = [1e3 * (b - a) for each in await streams for a, b in pairwise(each) if a > began_s]
    return {f"p{rank}_ms": round(float(np.percentile(gaps_ms, rank)), 1) for rank in (50, 99)}


def measure() -> dict:
    figures = {}
    for name, config in LAYOUTS.items():
        with live_cluster(config) as cluster:
            figures[name] = asyncio.run(token_gaps_ms(cluster.url))
    return {"token_gaps_beside_long_prompts": figures}
