"""Simulated: `role: auto` on 8 H100s, when the workload changes every five minutes.

Each period's requests arrive at the goodput of the fixed layout that is right for its workload. A
layout's score for a period is the number of requests that meet the objectives, over the right
layout's. `role: auto` runs through all the periods, from no prefill worker and with each period's
leftover load. A fixed layout starts each period empty, which favours it.
"""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from benchmarks.figures import argument_parser, save
from benchmarks.role_goodput import auto_layout, best_fixed
from benchmarks.split_goodput import GPUS, TPOT_OBJECTIVES_MS, fixed_layout
from cluster.tools.plan.fleet import Roles
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.replay import replay
from cluster.tools.traffic.request import Request
from cluster.tools.traffic.summary import summarise
from cluster.tools.traffic.workloads import WORKLOADS

PERIODS = ("long", "rag", "chat")
PERIOD_S = 300
# Each period's texts get ids of their own, so that none is a cache hit from an earlier period.
_IDS_PER_PERIOD = 1 << 24


def attainments(
    layout: Layout, rates: Mapping[str, float], roles: Roles | None = None
) -> dict[str, float]:
    """Runs a period of each workload in turn, at its rate."""
    requests: list[Request] = []
    for period, (name, rps) in enumerate(rates.items()):
        for each in WORKLOADS[name].requests(round(rps * PERIOD_S), rps):
            parts = tuple((text + period * _IDS_PER_PERIOD, tokens) for text, tokens in each.parts)
            requests.append(replace(each, at_s=each.at_s + period * PERIOD_S, parts=parts))
    outcomes = replay(layout, requests, roles=roles)
    attained = {}
    for name in rates:
        # A refused request has its prompt's length too, and no two workloads share a length.
        own = [each for each in outcomes if each.prompt_tokens == WORKLOADS[name].prompt_tokens]
        attained[name] = summarise(own, layout.config.slo.tpot_ms).slo_attainment
    return attained


def compare(tpot_ms: float) -> dict:
    right = {name: best_fixed(name, tpot_ms) for name in PERIODS}
    rates = {name: each["rps"] for name, each in right.items()}

    def attainment(name: str, prefill: int, split: str = "auto") -> float:
        layout = fixed_layout(tpot_ms, prefill, split=split)
        return attainments(layout, {name: rates[name]})[name]

    for name, each in right.items():
        each["slo_attainment"] = attainment(name, each["prefill"], each["split"])

    def score(name: str, attained: float) -> float:
        return round(attained / right[name]["slo_attainment"], 3)

    roles = Roles()
    attained = attainments(auto_layout(tpot_ms), rates, roles)
    auto = {name: score(name, attained[name]) for name in PERIODS}

    # A period that a layout has not run yet counts as 1, so the layouts that cannot win stop early.
    def at_best(scores: Mapping[str, float]) -> float:
        return fmean(scores.get(name, 1) for name in PERIODS)

    fixed: dict[int, dict[str, float]] = {prefill: {} for prefill in range(GPUS)}
    while len(fixed[best := max(fixed, key=lambda count: at_best(fixed[count]))]) < len(PERIODS):
        name = PERIODS[len(fixed[best])]
        fixed[best][name] = score(name, attainment(name, best))
    return {
        "the right layout for each period": right,
        "role: auto": auto | {"mean": round(at_best(auto), 3)},
        "role changes": [f"{each.at_s:.0f} s: to {each.to_role}" for each in roles.changes],
        "fixed layouts, by prefill workers": fixed,
        "best fixed layout": {"prefill": best, "mean": round(at_best(fixed[best]), 3)},
        "role: auto over the best fixed layout": round(at_best(auto) / at_best(fixed[best]), 3),
    }


def main() -> None:
    parser = argument_parser("role_shifts", __doc__)
    parser.add_argument("--tpot-ms", type=int, nargs="+", default=TPOT_OBJECTIVES_MS)
    arguments = parser.parse_args()
    save({f"{each} ms a token": compare(each) for each in arguments.tpot_ms}, arguments.output)


if __name__ == "__main__":
    main()
