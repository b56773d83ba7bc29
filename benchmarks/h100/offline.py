"""The builtin engine under the loads of `peer`: offline, and in bfloat16."""

import asyncio

from benchmarks.h100.peer import LOADS
from benchmarks.llama_8b import engine_spec, random_prompt
from benchmarks.local_engine import local_engine


async def run_loads() -> dict[str, int]:
    figures = {}
    with engine_spec(max(requests for _, _, requests in LOADS)) as spec:
        async with local_engine(spec) as local:
            for prompt_tokens, max_tokens, requests in LOADS:
                prompts = [random_prompt(prompt_tokens) for _ in range(requests)]
                run = await local.run(prompts, max_tokens=max_tokens)
                seconds, _ = run.steps[-1]
                figures[f"bf16_{prompt_tokens}_{max_tokens}"] = round(len(run.tokens) / seconds)
    return figures


def measure() -> dict:
    return {"builtin_offline": asyncio.run(run_loads())}
