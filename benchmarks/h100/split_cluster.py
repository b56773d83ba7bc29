"""A whole split cluster on this machine's GPU, over HTTP: the Llama-3.1-8B shape, random weights.

Measures the hand-off of 4,096-token prompts, and the time between tokens for 64 streams of about
1,024 tokens, as the `openai` client sees them.
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.llama_8b import live_cluster
from tests.support.cluster import Cluster

HAND_OFF_TOKENS = 4096
HAND_OFFS = 20
STREAMS = 64
_rng = random.Random(0)


def chat(cluster: Cluster, prompt_tokens: int, max_tokens: int) -> tuple[list[float], dict]:
    """When each chunk of a reply to a unique prompt came, and its trace."""
    words = " ".join(f"w{_rng.randrange(100_000)}" for _ in range(prompt_tokens))
    times_s = [time.perf_counter()]
    for chunk in cluster.client.chat.completions.create(
        model="llama",
        messages=[{"role": "user", "content": words}],
        max_tokens=max_tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    ):
        times_s.append(time.perf_counter())
        trace = getattr(chunk, "baton", None)
    if (trace["transport"], trace["transferred_tokens"]) != ("nixl", prompt_tokens):
        raise RuntimeError(f"the prompt did not cross over NIXL: {trace}")
    return times_s, trace


def measure_hand_offs(cluster: Cluster) -> dict[str, float]:
    samples = []
    # The first pays for connecting.
    for _ in range(1 + HAND_OFFS):
        (before,) = cluster.workers("decode")
        times_s, trace = chat(cluster, HAND_OFF_TOKENS, max_tokens=4)
        cluster.wait_until_idle()
        (after,) = cluster.workers("decode")
        moved_bytes, copy_s = (after[key] - before[key] for key in ("received_bytes", "copy_s"))
        samples.append(
            {
                "moved_mib": moved_bytes / 2**20,
                "copy_ms": copy_s * 1e3,
                "copy_gb_per_s": moved_bytes / copy_s / 1e9,
                "hand_off_ms": trace["transfer_ms"],
                "hand_off_gb_per_s": moved_bytes / trace["transfer_ms"] / 1e6,
                "first_token_ms": (times_s[1] - times_s[0]) * 1e3,
                "second_token_ms": (times_s[2] - times_s[1]) * 1e3,
            }
        )
    medians = {key: statistics.median(each[key] for each in samples[1:]) for key in samples[0]}
    return medians | {
        "slowest_copy_gb_per_s": min(each["copy_gb_per_s"] for each in samples[1:]),
        "first_hand_off_ms": samples[0]["hand_off_ms"],
    }


def measure_streams(cluster: Cluster) -> dict[str, float]:
    """Only while all of them decode: before that, the prefill worker shares the GPU."""
    with ThreadPoolExecutor(STREAMS) as pool:
        replies = list(pool.map(lambda _: chat(cluster, 768, max_tokens=512)[0], range(STREAMS)))
    all_from_s, all_until_s = max(r[2] for r in replies), min(r[-1] for r in replies)
    chunks = sum(all_from_s < each <= all_until_s for reply in replies for each in reply)
    # A chunk has one token or, if the client lags, several: this can only overstate the gap.
    return {"token_gap_ms": (all_until_s - all_from_s) * 1e3 * STREAMS / chunks}


def measure() -> dict:
    with live_cluster({"router": {"split": "always"}}) as cluster:
        figures = measure_hand_offs(cluster) | measure_streams(cluster)
        cluster.wait_until_idle()
        (decode,) = cluster.workers("decode")
        figures["decode_computed_prompt_tokens"] = decode["computed_prompt_tokens"]
    return {"split_cluster": {name: round(value, 2) for name, value in figures.items()}}
