"""Simulated: the goodput of 8 H100s with each `split`, at the best ratio for each."""

import multiprocessing
from itertools import product

from benchmarks.figures import argument_parser, save
from cluster.config.file import parse_config
from cluster.tools.plan.goodput import find_goodput, steady_run
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.workloads import WORKLOADS

GPUS = 8
TPOT_OBJECTIVES_MS = (15, 50)
# Where the search for the best number of prefill workers begins.
FIRST_PREFILL_WORKERS = {"chat": 5, "rag": 1, "long": 5, "short": 5}
# Another ratio's goodput is searched for only if it can carry this multiple of the best so far.
WORTH_SEARCHING = 1.015


def fixed_layout(tpot_ms: float, prefill: int, **router: object) -> Layout:
    config = {
        "slo": {"ttft_ms": 500, "ttft_slowdown": 5, "tpot_ms": tpot_ms},
        "router": router,
        "sim": {"profile": "llama-3.1-8b-h100"},
        "pools": {"prefill": {"min_replicas": prefill}, "decode": {"min_replicas": GPUS - prefill}},
    }
    return Layout(parse_config(config), link_gb_per_s=50)


def compare(workload: str, tpot_ms: float) -> dict:
    unloaded = UnloadedTimes([spec.engine for spec in fixed_layout(tpot_ms, 0).pools()])

    def goodput(prefill: int, near_rps: float | None = None, **router: object) -> dict:
        layout = fixed_layout(tpot_ms, prefill, **router)
        summary = find_goodput(layout, WORKLOADS[workload], unloaded, near_rps=near_rps).summary
        rps = summary.offered_rps if summary.slo_attainment >= GOODPUT_ATTAINMENT else 0
        return {"prefill": prefill, "rps": round(rps, 2), "hit_rate": round(summary.hit_rate, 3)}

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

    never = goodput(0, split="never")
    round_robin = goodput(0, never["rps"], split="never", policy="round_robin")
    always = climb("always", goodput(FIRST_PREFILL_WORKERS[workload], never["rps"], split="always"))
    # With no prefill worker `auto` is `never`, so it is given at least one. It starts from the
    # ratio that is nearest to the better of the other two.
    rival = max(never, always, key=lambda each: each["rps"])
    auto = climb("auto", goodput(max(1, rival["prefill"]), rival["rps"], split="auto"))
    three_routers = goodput(auto["prefill"], auto["rps"], min_replicas=3)
    figures = {
        "never": never,
        "always": always,
        "auto": auto,
        "auto, 3 routers": three_routers,
        "unsplit round_robin": round_robin,
        "never over round_robin": round(never["rps"] / round_robin["rps"], 3),
        "auto over the better": round(auto["rps"] / rival["rps"], 3),
        "auto over round_robin": round(auto["rps"] / round_robin["rps"], 3),
        "3 routers over 1": round(three_routers["rps"] / auto["rps"], 3),
    }
    print(workload, tpot_ms, figures, flush=True)
    return figures


def main() -> None:
    parser = argument_parser("split_goodput", __doc__)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    cases = list(product(WORKLOADS, TPOT_OBJECTIVES_MS))
    with multiprocessing.Pool(arguments.processes) as pool:
        results = pool.starmap(compare, cases, chunksize=1)
    names = [f"{workload}, {tpot_ms} ms a token" for workload, tpot_ms in cases]
    save(dict(zip(names, results, strict=True)), arguments.output)


if __name__ == "__main__":
    main()
