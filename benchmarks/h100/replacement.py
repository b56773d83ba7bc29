"""Kills the workers of a split cluster on one GPU, and measures what their replacements get.

The prefill worker is killed three times in a row, and then the decode worker once. Each kill
follows hand-offs, so the decode worker has the prefill worker's KV pool mapped.
"""

import os
import signal
import time

from benchmarks.h100.split_cluster import measure_hand_offs
from benchmarks.llama_8b import live_cluster
from cluster.hardware import local_gpus
from tests.support.cluster import Cluster
from tests.support.waiting import wait_until

KILLED_ROLES = ("prefill", "prefill", "prefill", "decode")
_REPLACEMENT_DEADLINE_S = 150


def used_mib() -> int:
    """As nvidia-smi counts it, with what the driver reserves."""
    (gpu,) = local_gpus()
    return (gpu.total_bytes - gpu.free_bytes) >> 20


def hand_off_figures(cluster: Cluster) -> dict[str, float]:
    figures = measure_hand_offs(cluster)
    return {key: round(figures[key], 2) for key in ("first_hand_off_ms", "hand_off_ms", "copy_ms")}


def kill_and_replace(cluster: Cluster, role: str) -> dict:
    (victim,) = cluster.workers(role)
    share_mib = (local_gpus()[0].total_bytes >> 20) // 2
    before_mib, killed_s = used_mib(), time.monotonic()
    os.kill(victim["pid"], signal.SIGKILL)
    wait_until(lambda: used_mib() <= share_mib)
    freed_s, after_mib = time.monotonic() - killed_s, used_mib()

    def replacements() -> list[dict]:
        ready = [each for each in cluster.workers(role) if each["state"] == "ready"]
        return [each for each in ready if each["pid"] != victim["pid"]]

    wait_until(replacements, _REPLACEMENT_DEADLINE_S)
    return {
        "killed": role,
        "used_mib_before": before_mib,
        "used_mib_after": after_mib,
        "freed_s": round(freed_s, 2),
        "replaced_s": round(time.monotonic() - killed_s, 1),
        "pool_blocks_before": victim["total_blocks"],
        "pool_blocks_after": replacements()[0]["total_blocks"],
    } | hand_off_figures(cluster)


def measure() -> dict:
    with live_cluster({"router": {"split": "always"}}) as cluster:
        first_workers = hand_off_figures(cluster)
        kills = [kill_and_replace(cluster, role) for role in KILLED_ROLES]
    return {"replacement": {"first_workers": first_workers, "kills": kills}}
