"""How long a stream pauses when its decode worker is killed or frozen, on a live cluster."""

import asyncio
import os
import signal
import time
from itertools import pairwise

import aiohttp

from benchmarks.figures import argument_parser, save
from benchmarks.sim_cluster import SimCluster, pools, sim_cluster
from tests.support.waiting import wait_until
from tests.support.workers import random_prompt

TRIALS = 3
PROMPT_TOKENS = 2000
FAULT_AT_TOKEN = 50
SIM = {"step_ms": 7, "prefill_tokens_per_s": 45_000}


async def longest_gap_s(cluster: SimCluster, fault: signal.Signals, trial: int) -> float:
    live = cluster.live
    wait_until(lambda: [each["state"] for each in live.workers()] == ["ready"] * 3, 180)
    prompt = random_prompt(PROMPT_TOKENS, f"{fault} {trial}")
    body = {"prompt": prompt, "max_tokens": 300, "temperature": 1, "seed": trial}
    tokens, times_s, victim = [], [], None
    async with aiohttp.ClientSession() as session:
        async for new_tokens, event in cluster.stream(session, body):
            tokens += new_tokens
            times_s.append(time.perf_counter())
            usage = event.get("usage")
            if victim is None and len(tokens) >= FAULT_AT_TOKEN:
                workers = await asyncio.to_thread(live.workers, "decode")
                (victim,) = [each["pid"] for each in workers if each["active_requests"]]
                os.kill(victim, fault)
    if fault == signal.SIGSTOP:
        os.kill(victim, signal.SIGCONT)
    if (tokens, usage["completion_tokens"]) != (cluster.expected(body), 300):
        raise RuntimeError("the reply is not the undisturbed one")
    return max(b - a for a, b in pairwise(times_s))


def main() -> None:
    output = argument_parser("recovery", __doc__).parse_args().output
    config = {"sim": SIM, "router": {"split": "always"}, "pools": pools(1, 2)}
    figures = {}
    with sim_cluster(config) as cluster:
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            gaps_s = [asyncio.run(longest_gap_s(cluster, fault, n)) for n in range(TRIALS)]
            figures[f"{fault.name.lower()}_gaps_s"] = [round(each, 3) for each in gaps_s]
    save(figures, output)


if __name__ == "__main__":
    main()
