"""Simulated: what halving and doubling each constant of the cost model does, on four loads."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks import trace_placement
from benchmarks.figures import argument_parser, save
from benchmarks.split_goodput import fixed_layout
from cluster.tools.plan.goodput import steady_run
from cluster.tools.plan.layout import UnloadedTimes
from cluster.tools.traffic.workloads import WORKLOADS
from router.placement import cost_model
from router.placement.placement import Placement
from router.placement.request import PlacementRequest
from router.placement.route import Route

TRACE_REQUESTS, TRACE_RATE_SCALE = 2000, 3
# The workload, TPOT objective, prefill workers and requests/s. Each rate is near the goodput.
STEADY_LOADS = (("long", 15, 5, 3.7), ("rag", 15, 1, 11.8), ("chat", 50, 0, 55))
# For each constant whose term could be left out, the value that leaves it out.
LEFT_OUT = {
    "_COMING_STREAMS": 0,
    "_LONG_WAIT_S": inf,
    "_DUPLICATE_PRICE": 0,
    "_MOST_PAUSE_SHARE": inf,
    "_FOLLOW_ALLOWANCE": 1,
}

Figures = dict[str, float]
Load = Callable[[type[Placement] | None], Figures]


class Variant(NamedTuple):
    constant: str
    change: str
    value: float

    def applied(self) -> AbstractContextManager[float]:
        return mock.patch.object(cost_model, self.constant, self.value)


def variants() -> Iterator[Variant]:
    for name, value in vars(cost_model).items():
        if name.startswith("_") and name.isupper():
            yield Variant(name, "halved", value / 2)
            yield Variant(name, "doubled", value * 2)
            if name in LEFT_OUT:
                yield Variant(name, "left out", LEFT_OUT[name])
            if name == "_STREAM_WEIGHT":
                # One different decision changes all later ones, so these two show the noise.
                yield Variant(name, "2% less", value * 0.98)
                yield Variant(name, "2% more", value * 1.02)


def watching(inert: set[Variant]) -> type[Placement]:
    """The `kv` policy, which also drops from `inert` each variant that would route otherwise."""

    class Watching(Placement):
        def route(self, request: PlacementRequest) -> Route | None:
            state, others = self._rng.getstate(), {}
            for variant in inert:
                with variant.applied():
                    others[variant] = super().route(request)
                self._rng.setstate(state)
            route = super().route(request)
            for variant, other in others.items():
                if route and other and replace(other, cost_s=route.cost_s) != route:
                    inert.remove(variant)
            return route

    return Watching


def on_trace(trace: Path, policy: type[Placement] | None) -> Figures:
    run = trace_placement.run(trace, TRACE_RATE_SCALE, policy=policy, most_requests=TRACE_REQUESTS)
    return {key: run[key] for key in ("hit_rate", *trace_placement.LATENCIES)}


def on_workload(
    name: str, tpot_ms: float, prefill: int, rps: float, policy: type[Placement] | None
) -> Figures:
    layout = fixed_layout(tpot_ms, prefill)
    unloaded = UnloadedTimes([spec.engine for spec in layout.pools()])
    summary = steady_run(layout, WORKLOADS[name], rps, unloaded, policy).summary
    return {"slo_attainment": summary.slo_attainment}


def sweep(load: Load) -> dict:
    """A variant that changes no route of the first run would repeat that run, and is not run."""
    inert = set(variants())
    baseline = load(watching(inert))
    figures: dict = {"as shipped": baseline}
    for variant in list(variants()):
        result: Figures | str = "changes no route"
        if variant not in inert:
            with variant.applied():
                result = {key: round(value / baseline[key], 3) for key, value in load(None).items()}
        figures[f"{variant.constant} {variant.change}"] = result
        print(variant, result, flush=True)
    return figures


def main() -> None:
    parser = argument_parser("cost_constants", __doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation_trace.jsonl, or another")
    arguments = parser.parse_args()
    loads: dict[str, Load] = {
        f"{each[0]}, {each[1]} ms a token": partial(on_workload, *each) for each in STEADY_LOADS
    }
    loads["trace"] = partial(on_trace, arguments.trace)
    with multiprocessing.Pool() as pool:
        sweeps = pool.map(sweep, loads.values(), chunksize=1)
    save(dict(zip(loads, sweeps, strict=True)), arguments.output)


if __name__ == "__main__":
    main()
