"""Simulates each layout in question, and says which to use."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from msgspec.structs import replace

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.schema import Config
from cluster.hardware import available_host_bytes, usable_cores
from cluster.tools.plan.advice import (
    Prices,
    conclude,
    describe,
    merit,
    role_notes,
    scaling_notes,
    timing_notes,
)
from cluster.tools.plan.fleet import DEFAULT_COLD_START_S, Elasticity, Roles
from cluster.tools.plan.goodput import find_goodput, steady_run
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.plan.replay import replay
from cluster.tools.plan.search import Family, counts_between, families
from cluster.tools.report.output import Progress
from cluster.tools.report.report import Report, Run
from cluster.tools.traffic.traffic import Load, Traffic, describe_objectives
from cluster.tools.traffic.workloads import Workload
from protocol.errors import SetupError
from router.settings import SloSettings

# One 400 Gb/s network card for each GPU.
DEFAULT_LINK_GB_PER_S = 50.0
# A search for the highest rate has no end without objectives.
_SEARCH_SLO = SloSettings(ttft_ms=500, ttft_slowdown=5, tpot_ms=50)
_PROCESS_BYTES = 1 << 30
_POLL_S = 0.2


@dataclass(frozen=True)
class Question:
    config: Config
    traffic: Traffic
    # None: the highest rate at which a synthetic workload meets the objectives.
    load: Load | None
    # None: the configuration's own pools.
    gpus: int | None = None
    profiles: Sequence[str] = ()
    links_gb_per_s: Sequence[float] = (DEFAULT_LINK_GB_PER_S,)
    prices: Prices = Prices()  # noqa: RUF009 (frozen)
    # For pools that scale, which they do under a given load.
    cold_start_s: float = DEFAULT_COLD_START_S


def plan(question: Question) -> Report:
    config = question.config
    if question.load is None and config.slo == SloSettings():
        config = replace(config, slo=_SEARCH_SLO)
    if question.gpus is None:
        check_gpu_budget(config)
        runner = _Runner(question, _own_layouts(config, question))
    else:
        runner = _search(config, question, question.gpus)
    results = sorted(runner.results.values(), key=lambda result: result[0].workers("prefill"))
    notes = [
        f"Workload: {question.traffic}; "
        f"{question.load or 'each layout at the highest rate that meets the SLOs'}",
        describe_objectives(config.slo),
        *timing_notes([layout for layout, _ in results], question.prices),
        *(note for layout, run in results for note in scaling_notes(layout, run)),
        *(note for _, run in results for note in role_notes(run)),
    ]
    report = Report("Simulated", notes, [run for _, run in results], details={"simulated": True})
    conclude(report, results, question.traffic)
    return report


def _own_layouts(config: Config, question: Question) -> list[Layout]:
    def on(profile: str) -> Config:
        pools = {name: replace(pool, profile=profile) for name, pool in config.pools.items()}
        return replace(config, pools=pools)

    configs = [on(profile) for profile in question.profiles] or [config]
    return [Layout(each, link) for each in configs for link in question.links_gb_per_s]


def _search(config: Config, question: Question, gpus: int) -> "_Runner":
    found = families(config, gpus, question.profiles, question.links_gb_per_s)
    tried: list[tuple[Family, list[int]]] = [
        (family, family.first_counts()) for family in found if family.prefill_counts()
    ]
    if not tried:
        raise SetupError(f"--gpus {gpus} is too few: one worker needs more than {gpus} GPU(s)")
    runner = _Runner(question, [family.layout(n) for family, counts in tried for n in counts])
    while True:
        layouts: list[Layout] = []
        for family, counts in tried:
            merits = {n: merit(runner.results[repr(family.layout(n))][1]) for n in counts}
            more = counts_between(
                max(merits, key=merits.__getitem__), counts, family.prefill_counts()
            )
            counts += more
            layouts += map(family.layout, more)
        if not layouts:
            return runner
        runner.run(layouts)


class _Runner:
    """Runs layouts, each once, on every core."""

    def __init__(self, question: Question, layouts: Sequence[Layout]) -> None:
        self.results: dict[str, tuple[Layout, Run]] = {}
        self._question = question
        # Shared, so that a slower GPU does not earn looser objectives.
        self._engines = [spec.engine for layout in layouts for spec in layout.pools()]
        self.run(layouts)

    def run(self, layouts: Sequence[Layout]) -> None:
        new = {repr(each): each for each in layouts if repr(each) not in self.results}
        question = self._question
        if len(new) == 1 and question.load is not None:
            progress = Progress("Requests simulated", len(question.traffic.requests(question.load)))
            runs = [self._simulate(next(iter(new.values())), progress.advance)]
        else:
            runs = self._simulate_all(list(new.values()))
        for (key, layout), run in zip(new.items(), runs, strict=True):
            describe(run, layout, question.prices, len(question.links_gb_per_s) > 1)
            self.results[key] = layout, run

    def _simulate_all(self, layouts: list[Layout]) -> list[Run]:
        progress = Progress("Layouts simulated", len(layouts))
        fitting = available_host_bytes() // _PROCESS_BYTES
        processes = max(1, min(len(layouts), usable_cores(), fitting))
        # Ctrl-C is for this process, which then ends the others.
        ignore = (signal.SIGINT, signal.SIG_IGN)
        with multiprocessing.get_context("spawn").Pool(processes, signal.signal, ignore) as pool:
            # The pool would replace a process that died, and wait for its result for ever.
            children = multiprocessing.active_children()
            pending = [pool.apply_async(self._simulate, (each,)) for each in layouts]
            for result in pending:
                while not result.ready():
                    result.wait(_POLL_S)
                    progress.advance(0)
                    if not all(child.is_alive() for child in children):
                        raise SetupError(
                            "a simulation was killed; the machine may be out of memory"
                        )
                progress.advance()
            return [result.get() for result in pending]

    def _simulate(self, layout: Layout, on_outcome: Callable[[], None] = lambda: None) -> Run:
        traffic, load = self._question.traffic, self._question.load
        unloaded = UnloadedTimes(self._engines)
        if load is None:
            assert isinstance(traffic.source, Workload)
            return find_goodput(layout, traffic.source, unloaded)
        is_open_ended = isinstance(traffic.source, Workload) and not traffic.most_requests
        if is_open_ended and load.rate_rps and not layout.is_elastic:
            assert isinstance(traffic.source, Workload)
            return steady_run(layout, traffic.source, load.rate_rps, unloaded)
        elasticity = Elasticity(self._question.cold_start_s) if layout.is_elastic else None
        roles = Roles()
        outcomes = replay(
            layout,
            traffic.requests(load),
            concurrency=load.concurrency,
            unloaded=unloaded,
            on_outcome=on_outcome,
            elasticity=elasticity,
            roles=roles,
        )
        run = Run.of("", outcomes, layout.config.slo.tpot_ms)
        if elasticity is not None:
            run.details = {
                "cold_start_s": elasticity.cold_start_s,
                "gpu_hours": round(sum(elasticity.gpu_hours.values()), 6),
                "pool_gpu_hours": {n: round(h, 6) for n, h in elasticity.gpu_hours.items()},
                "decisions": [asdict(step) for step in elasticity.decisions],
            }
        if layout.changes_roles:
            run.details |= roles.details()
        return run
