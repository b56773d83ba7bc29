"""Output tokens a second of one FP8 worker at full load, as HTTP clients read them.

A fixed number of streams each start again as they end. The first ones begin part-way through their
replies, so that the mix of prompts and streams is soon near the steady one. Tokens are then counted
until every stream has come round once, so that the window has prompts and tokens in their true mix.
"""

import asyncio
import time

from benchmarks.h100.streams import open_session, stream
from benchmarks.llama_8b import live_cluster

CONFIG = {
    "quantization": "fp8",
    "router": {"max_wait_s": 600},
    "pools": {"decode": {"kv_dtype": "fp8", "step_tokens": 8192}},
}
# Tokens in, tokens out, and streams: about as many as the KV cache holds.
LOADS = [(1000, 1000, 512), (2048, 128, 384)]


async def run_load(url: str, prompt_tokens: int, max_tokens: int, streams: int) -> dict:
    tokens = started = 0

    async def keep_streaming(skipped: int) -> None:
        nonlocal tokens, started
        while True:
            is_first = True
            async for count in stream(session, prompt_tokens + skipped, max_tokens - skipped):
                tokens += count
                started, is_first = started + is_first, False
            skipped = 0

    async def until_started(count: float) -> None:
        while started < count:  # noqa: ASYNC110 (many streams would have to set an event)
            await asyncio.sleep(0.01)

    async with open_session(url) as session, asyncio.TaskGroup() as group:
        # The prompts of short replies take so long that they spread their streams by themselves.
        spread = max_tokens if max_tokens >= prompt_tokens else 0
        tasks = [group.create_task(keep_streaming(n * spread // streams)) for n in range(streams)]
        await until_started(1.15 * streams)
        began_s, tokens_before, started_before = time.perf_counter(), tokens, started
        await until_started(started + streams)
        seconds = time.perf_counter() - began_s
        for task in tasks:
            task.cancel()
    output_tokens, prompts = tokens - tokens_before, started - started_before
    return {
        "streams": streams,
        "window_s": round(seconds, 1),
        "tokens_per_s": round(output_tokens / seconds),
        "output_tokens_per_prompt": round(output_tokens / prompts),
    }


def measure() -> dict:
    figures, details = {}, {}
    with live_cluster(CONFIG) as cluster:
        for load in LOADS:
            name = f"fp8_{load[0]}_{load[1]}"
            details[name] = asyncio.run(run_load(cluster.url, *load))
            figures[name] = details[name].pop("tokens_per_s")
            cluster.wait_until_idle()
    return figures | {"fp8_loads": details}
