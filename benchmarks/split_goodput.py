"""Simulated: the goodput of 8 H100s with each `split`, at the best ratio for each."""

import multiprocessing
from collections.abc import Callable

from benchmarks.figures import argument_parser, save
from cluster.config.file import parse_config
from cluster.tools.plan.goodput import find_goodput, steady_run
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT, Summary
from cluster.tools.traffic.workloads import WORKLOADS

GPUS = 8
TPOT_OBJECTIVES_MS = (15, 50)
# Where the searches begin, which saves most of their runs: the requests/s of unsplit round-robin
# and of `never`, and then the prefill workers and requests/s of `always` and of `auto`.
CASES = {
    ("chat", 15): (34, 34.4, (5, 39), (4, 41.5)),
    ("chat", 50): (55, 55, (5, 45), (1, 54)),
    ("rag", 15): (9, 11, (1, 11.4), (1, 11.8)),
    ("rag", 50): (17.2, 18.4, (2, 16.3), (1, 19)),
    ("long", 15): (2.4, 2.4, (5, 3.7), (5, 3.7)),
    ("long", 50): (4.2, 4.2, (6, 4.45), (4, 4.6)),
    ("short", 15): (400, 400, (5, 424), (5, 424)),
    ("short", 50): (495, 495, (5, 435), (1, 490)),
}
# Another ratio's goodput is searched for only if it can carry this multiple of the best so far.
WORTH_SEARCHING = 1.015


def layout_of(tpot_ms: float, pools: dict[str, dict], **router: object) -> Layout:
    config = {
        # Long prompts take a third of the CPU time to simulate in blocks of this size.
        "block_tokens": 256,
        "slo": {"ttft_ms": 500, "ttft_slowdown": 5, "tpot_ms": tpot_ms},
        "router": router,
        "sim": {"profile": "llama-3.1-8b-h100"},
        "pools": pools,
    }
    return Layout(parse_config(config), link_gb_per_s=50)


def fixed_layout(tpot_ms: float, prefill: int, **router: object) -> Layout:
    pools = {"prefill": {"min_replicas": prefill}, "decode": {"min_replicas": GPUS - prefill}}
    return layout_of(tpot_ms, pools, **router)


def passing_rps(summary: Summary) -> float:
    return round(summary.offered_rps, 2) if summary.slo_attainment >= GOODPUT_ATTAINMENT else 0


def case_name(workload: str, tpot_ms: float) -> str:
    return f"{workload}, {tpot_ms} ms a token"


def on_every_case(measure: Callable[[str, int], dict], processes: int | None) -> dict[str, dict]:
    with multiprocessing.Pool(processes) as pool:
        results = pool.starmap(measure, CASES, chunksize=1)
    return {case_name(*case): result for case, result in zip(CASES, results, strict=True)}


def compare(workload: str, tpot_ms: int) -> dict:
    unloaded = UnloadedTimes([spec.engine for spec in fixed_layout(tpot_ms, 0).pools()])

    def goodput(prefill: int, near_rps: float | None = None, **router: object) -> dict:
        layout = fixed_layout(tpot_ms, prefill, **router)
        summary = find_goodput(layout, WORKLOADS[workload], unloaded, near_rps=near_rps).summary
        hit_rate = round(summary.hit_rate, 3)
        return {"prefill": prefill, "rps": passing_rps(summary), "hit_rate": hit_rate}

    def better(best: dict, prefill: int, split: str) -> dict:
        """The goodput with that many prefill workers, if it beats `best`, or else `best`."""
        layout, rps = fixed_layout(tpot_ms, prefill, split=split), best["rps"] * WORTH_SEARCHING
        summary = steady_run(layout, WORKLOADS[workload], rps, unloaded).summary
        if summary.slo_attainment < GOODPUT_ATTAINMENT:
            return best
        return max(best, goodput(prefill, rps, split=split), key=lambda each: each["rps"])

    def climb(split: str, best: dict) -> dict:
        """From one ratio to its neighbours, for as long as goodput rises."""
        first = best
        for step in (-1, 1):
            while 0 < best["prefill"] + step < GPUS:
                if (other := better(best, best["prefill"] + step, split)) is best:
                    break
                best = other
            if best is not first:
                break
        return best

    round_robin_rps, never_rps, first_always, first_auto = CASES[workload, tpot_ms]
    round_robin = goodput(0, round_robin_rps, split="never", policy="round_robin")
    never = goodput(0, never_rps, split="never")
    always = climb("always", goodput(*first_always, split="always"))
    # With no prefill worker `auto` is `never`, so it is given at least one.
    auto = climb("auto", goodput(*first_auto, split="auto"))
    rival = max(never, always, key=lambda each: each["rps"])
    figures = {
        "never": never,
        "always": always,
        "auto": auto,
        "unsplit round_robin": round_robin,
        "never over round_robin": round(never["rps"] / round_robin["rps"], 3),
        "auto over the better": round(auto["rps"] / rival["rps"], 3),
        "auto over round_robin": round(auto["rps"] / round_robin["rps"], 3),
    }
    print(workload, tpot_ms, figures, flush=True)
    return figures


def main() -> None:
    parser = argument_parser("split_goodput", __doc__)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    save(on_every_case(compare, arguments.processes), arguments.output)


if __name__ == "__main__":
    main()
