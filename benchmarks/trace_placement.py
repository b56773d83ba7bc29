"""Simulated: a trace on 8 unsplit H100s, placed by `kv`, by Dynamo's cost rule and in turn."""

import json
import math
import multiprocessing
import resource
import time
from contextlib import nullcontext
from pathlib import Path

from benchmarks.dynamo_rule import dynamo_rule
from benchmarks.eviction import lru
from benchmarks.figures import argument_parser, save
from cluster.config.file import parse_config
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.replay import replay
from cluster.tools.traffic.summary import summarise
from cluster.tools.traffic.traffic import Load, Traffic
from router.placement.placement import Placement


class KvWithoutFetching(Placement):
    """The `kv` policy on equal terms with Dynamo's rule, which fetches no prefix from a peer."""

    fetches_prefixes = False


# Dynamo's default is 1.
WEIGHTS = (1, 8, 64, 512)
LATENCIES = ("ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "tpot_p99_ms")
CASES = {
    "kv": {},
    # With the 1,048,576 on the GPU, 2,400,000 tokens of 128 KiB.
    "kv, host tier": {"host_gib": (2_400_000 - (1 << 20)) / 8192},
    # The engines behind Dynamo evict by LRU, so the routing rules are all compared on that.
    "kv, LRU": {"is_lru": True},
    "kv, LRU, no prefix fetching": {"is_lru": True, "policy": KvWithoutFetching},
    "round_robin, LRU": {"is_lru": True, "router": {"policy": "round_robin"}},
    **{f"dynamo, weight {weight}, LRU": {"is_lru": True, "weight": weight} for weight in WEIGHTS},
}


def run(
    trace: Path,
    rate_scale: float,
    router: dict | None = None,
    policy: type[Placement] | None = None,
    weight: float = 0,
    host_gib: float | None = None,
    most_requests: int | None = None,
    is_lru: bool = False,
) -> dict:
    began_s = time.process_time()
    config = {
        "block_tokens": 64,
        "router": router,
        "sim": {"profile": "llama-3.1-8b-h100"},
        "pools": {
            "decode": {"min_replicas": 8, "kv_cache_tokens": 1 << 20, "host_kv_cache_gib": host_gib}
        },
    }
    with lru() if is_lru else nullcontext():
        outcomes = replay(
            Layout(parse_config(config), link_gb_per_s=50),
            Traffic(trace, most_requests).requests(Load(rate_scale=rate_scale)),
            policy=dynamo_rule(weight) if weight else policy,
        )
    summary = summarise(outcomes, None)
    ttft, tpot = summary.ttft_ms, summary.tpot_ms
    return {
        "hit_rate": round(summary.hit_rate, 4),
        "refused": summary.rejected + summary.failed,
        **dict(zip(LATENCIES, (ttft.mean, ttft.p99, tpot.mean, tpot.p99), strict=True)),
        "cpu_s": round(time.process_time() - began_s),
        "memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
    }


def best_of_dynamo(runs: dict[str, dict]) -> str | None:
    dynamo = [name for name in runs if name.startswith("dynamo")]
    return min(dynamo, key=lambda name: math.prod(map(runs[name].get, LATENCIES)), default=None)


def main() -> None:
    parser = argument_parser("trace_placement", __doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl, or another")
    parser.add_argument("--processes", type=int)
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=CASES, help="the others keep their figures"
    )
    arguments = parser.parse_args()
    figures = json.loads(arguments.output.read_text()) if arguments.output.exists() else {}
    with multiprocessing.Pool(arguments.processes, maxtasksperchild=1) as pool:
        pending = {
            (name, scale): pool.apply_async(run, (arguments.trace, scale), CASES[name])
            for name in arguments.cases
            for scale in (3, 1)
        }
        for (name, scale), result in pending.items():
            runs = figures.setdefault(f"rate x{scale}", {})
            runs[name] = result.get()
            runs["best of dynamo"] = best_of_dynamo(runs)
            save(figures, arguments.output)


if __name__ == "__main__":
    main()
