"""Simulated: the goodput of 8 H100s with each `split`, at the best ratio for each."""

import multiprocessing
from itertools import product

from benchmarks.figures import argument_parser, save
from cluster.config.file import parse_config
from cluster.tools.plan.goodput import find_goodput
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.workloads import WORKLOADS

GPUS = 8
TPOT_OBJECTIVES_MS = (15, 50)
# Where the search for the best number of prefill workers begins.
FIRST_PREFILL_WORKERS = {"chat": 4, "rag": 1, "long": 5, "short": 4}


def compare(workload: str, tpot_ms: float) -> dict:
    def goodput(prefill: int, near: dict | None = None, **router: object) -> dict:
        config = {
            "slo": {"ttft_ms": 500, "ttft_slowdown": 5, "tpot_ms": tpot_ms},
            "router": router,
            "sim": {"profile": "llama-3.1-8b-h100"},
            "pools": {
                "prefill": {"min_replicas": prefill},
                "decode": {"min_replicas": GPUS - prefill},
            },
        }
        layout = Layout(parse_config(config), link_gb_per_s=50)
        unloaded = UnloadedTimes([spec.engine for spec in layout.pools()])
        near_rps = near and near["rps"]
        summary = find_goodput(layout, WORKLOADS[workload], unloaded, near_rps=near_rps).summary
        rps = summary.offered_rps if summary.slo_attainment >= GOODPUT_ATTAINMENT else 0
        return {"prefill": prefill, "rps": round(rps, 2), "hit_rate": round(summary.hit_rate, 3)}

    def climb(split: str, first: int, near: dict) -> dict:
        """From one ratio to its neighbours, for as long as goodput rises."""
        best = goodput(first, near, split=split)
        for step in (-1, 1):
            while 0 < best["prefill"] + step < GPUS:
                other = goodput(best["prefill"] + step, best, split=split)
                if other["rps"] <= best["rps"]:
                    break
                best = other
            if best["prefill"] != first:
                break
        return best

    never = goodput(0, split="never")
    always = climb("always", FIRST_PREFILL_WORKERS[workload], never)
    # With no prefill worker `auto` is `never`, so it is given at least one.
    auto = climb("auto", always["prefill"], max(never, always, key=lambda each: each["rps"]))
    round_robin = goodput(0, never, split="never", policy="round_robin")
    three_routers = goodput(auto["prefill"], auto, min_replicas=3)
    figures = {
        "never": never,
        "always": always,
        "auto": auto,
        "auto, 3 routers": three_routers,
        "unsplit round_robin": round_robin,
        "auto over the better": round(auto["rps"] / max(never["rps"], always["rps"]), 3),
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
