"""Simulated: the goodput of 8 H100s with `role: auto`, against the best fixed layout's.

The fixed layouts' figures are read from the results of `benchmarks.split_goodput`.
"""

import json
from pathlib import Path

from benchmarks.figures import argument_parser, save
from benchmarks.split_goodput import GPUS, case_name, layout_of, on_every_case, passing_rps
from cluster.tools.plan.goodput import find_goodput
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.traffic.workloads import WORKLOADS

_FIXED_RESULTS = Path(__file__).parent / "results" / "split_goodput.json"


def auto_layout(tpot_ms: float) -> Layout:
    return layout_of(tpot_ms, {"gpus": {"role": "auto", "min_replicas": GPUS}})


def fixed_results(workload: str, tpot_ms: float) -> dict[str, dict]:
    return json.loads(_FIXED_RESULTS.read_text())[case_name(workload, tpot_ms)]


def best_fixed(workload: str, tpot_ms: float) -> dict:
    results = fixed_results(workload, tpot_ms)
    split = max(("auto", "never", "always"), key=lambda each: results[each]["rps"])
    return {"split": split, "prefill": results[split]["prefill"], "rps": results[split]["rps"]}


def compare(workload: str, tpot_ms: float) -> dict:
    layout, best = auto_layout(tpot_ms), best_fixed(workload, tpot_ms)
    round_robin = fixed_results(workload, tpot_ms)["unsplit round_robin"]
    unloaded = UnloadedTimes([spec.engine for spec in layout.pools()])
    # Only the search begins at that rate. The pool is not told the ratio.
    run = find_goodput(layout, WORKLOADS[workload], unloaded, near_rps=best["rps"])
    rps = passing_rps(run.summary)
    figures = {
        "role: auto": {
            "prefill": run.details["auto_prefill_workers"]["gpus"],
            "rps": rps,
            "role changes while measured": len(run.details["role_changes"]),
        },
        "best fixed layout": best,
        "over the best fixed layout": round(rps / best["rps"], 3),
        "over round_robin": round(rps / round_robin["rps"], 3),
    }
    print(workload, tpot_ms, figures, flush=True)
    return figures


def main() -> None:
    parser = argument_parser("role_goodput", __doc__)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    save(on_every_case(compare, arguments.processes), arguments.output)


if __name__ == "__main__":
    main()
