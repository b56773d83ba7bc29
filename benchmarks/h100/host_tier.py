"""The first token of a 16,000-token prompt: computed, and brought back from host memory."""

import asyncio
import statistics

from benchmarks.llama_8b import engine_spec, random_prompt
from benchmarks.local_engine import local_engine

PREFIX_TOKENS = 16_000
POOL = {"kv_cache_tokens": 20_480, "host_kv_cache_gib": 6}
ROUNDS = 3


async def first_token_ms() -> dict:
    computed_s, restored_s = [], []
    with engine_spec(8, POOL) as spec:
        async with local_engine(spec) as local:
            for _ in range(ROUNDS):
                prefix = random_prompt(PREFIX_TOKENS)
                computed = await local.run([prefix + random_prompt(8)], max_tokens=1)
                for _ in range(POOL["kv_cache_tokens"] // 2048):
                    await local.run([random_prompt(2048)], max_tokens=1)
                before = local.engine.load().restored_tokens
                restored = await local.run([prefix + random_prompt(8)], max_tokens=1)
                if (tokens := local.engine.load().restored_tokens - before) != PREFIX_TOKENS:
                    raise RuntimeError(f"{tokens} tokens came from host memory")
                computed_s.append(computed.steps[0][0])
                restored_s.append(restored.steps[0][0])
    computed_ms, restored_ms = (1e3 * statistics.median(each) for each in (computed_s, restored_s))
    return {
        "computed_over_restored": round(computed_ms / restored_ms, 2),
        "host_tier": {"computed_ms": round(computed_ms, 1), "restored_ms": round(restored_ms, 1)},
    }


def measure() -> dict:
    return asyncio.run(first_token_ms())
