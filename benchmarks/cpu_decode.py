"""SmolLM2-135M decoding on the CPU in float32: the builtin engine beside transformers."""

import asyncio
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.figures import argument_parser, save
from benchmarks.local_engine import local_engine
from cluster.hardware import usable_cores
from tests.support.smollm import smollm_folder
from tests.support.workers import random_prompt, worker_spec
from worker.settings import Batching

PROMPT_TOKENS, REPLY_TOKENS = 32, 48
ROUNDS = 3


class Clock:
    """A streamer, which transformers calls with the prompt and then with each step's tokens."""

    def __init__(self) -> None:
        self.times_s: list[float] = []

    def put(self, _tokens: torch.Tensor) -> None:
        self.times_s.append(time.perf_counter())

    def end(self) -> None:
        pass


def peer_tokens_per_s(model: torch.nn.Module, prompts: list[list[int]]) -> float:
    clock, ids = Clock(), torch.tensor(prompts)
    lengths = {"max_new_tokens": REPLY_TOKENS, "min_new_tokens": REPLY_TOKENS}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=clock, **lengths
    )
    return len(prompts) * (REPLY_TOKENS - 1) / (clock.times_s[-1] - clock.times_s[1])


async def compare() -> dict:
    folder = smollm_folder(weights=True)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    spec = worker_spec(folder, "decode", "builtin", batching=Batching(512, 64), block_tokens=32)
    figures = {}
    async with local_engine(spec.engine) as local:
        for streams in (1, 16):
            ours, theirs = [], []
            for turn in range(ROUNDS):
                prompts = [random_prompt(PROMPT_TOKENS, (turn, n)) for n in range(streams)]
                ours.append((await local.run(prompts, max_tokens=REPLY_TOKENS)).tokens_per_s())
                theirs.append(peer_tokens_per_s(peer, prompts))
            figures[f"{streams} streams"] = {
                "builtin_tokens_per_s": round(statistics.median(ours), 1),
                "transformers_tokens_per_s": round(statistics.median(theirs), 1),
            }
    return {"cores": usable_cores()} | figures


if __name__ == "__main__":
    output = argument_parser("cpu_decode", __doc__).parse_args().output
    save(asyncio.run(compare()), output)
