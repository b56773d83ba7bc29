"""What speculation costs when no draft ever holds.

The draft model has the Llama-3.2-1B shape, and random weights of its own.
"""

import asyncio
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.llama_8b import CONFIG, engine_spec, random_prompt
from benchmarks.local_engine import local_engine
from worker.settings import SpeculationSettings

DRAFT_SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
STREAMS, PROMPT_TOKENS, REPLY_TOKENS = 8, 1000, 256
ROUNDS = 3


async def step_ms(speculation: SpeculationSettings | None) -> dict[str, float]:
    with engine_spec(64, {"speculation": speculation, "kv_cache_tokens": 65_536}) as spec:
        async with local_engine(spec) as local:
            rates = []
            for _ in range(ROUNDS):
                prompts = [random_prompt(PROMPT_TOKENS) for _ in range(STREAMS)]
                rates.append((await local.run(prompts, max_tokens=REPLY_TOKENS)).tokens_per_s())
            load = local.engine.load()
    return {
        # The mean, so that the first round's learning counts.
        "token_ms": round(statistics.fmean(1e3 * STREAMS / rate for rate in rates), 3),
        "drafted_tokens": load.drafted_tokens,
        "accepted_tokens": load.accepted_draft_tokens,
    }


def measure() -> dict:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(CONFIG | DRAFT_SHAPE))
        drafting = asyncio.run(step_ms(SpeculationSettings("draft", 4, folder)))
    plain = asyncio.run(step_ms(None))
    return {
        "never_accepted_over_plain": round(drafting["token_ms"] / plain["token_ms"], 3),
        "never_accepted": drafting | {"plain_token_ms": plain["token_ms"]},
    }
