"""Simulates layouts, each once, on every core."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict

from cluster.hardware import available_host_bytes, usable_cores
from cluster.tools.plan.advice import describe
from cluster.tools.plan.fleet import Elasticity, Roles
from cluster.tools.plan.goodput import find_goodput, steady_run
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.plan.question import Question
from cluster.tools.plan.replay import replay
from cluster.tools.plan.screening import rough_goodput_rps
from cluster.tools.report.output import Progress
from cluster.tools.report.report import Run
from cluster.tools.traffic.workloads import Workload
from protocol.errors import SetupError

_PROCESS_BYTES = 1 << 30
_POLL_S = 0.2


class Runner:
    def __init__(self, question: Question, reference: Sequence[Layout]) -> None:
        """The fastest worker of `reference` sets every layout's objective for `ttft_slowdown`, so
        that a slower GPU does not earn a looser one."""
        self.results: dict[str, tuple[Layout, Run]] = {}
        self._question = question
        self._engines = [spec.engine for each in reference for spec in each.pools()]

    @property
    def unloaded(self) -> UnloadedTimes:
        return UnloadedTimes(self._engines)

    def result(self, layout: Layout) -> Run:
        return self.results[repr(layout)][1]

    def run(self, layouts: Sequence[Layout]) -> None:
        new = {repr(each): each for each in layouts if repr(each) not in self.results}
        question = self._question
        if not new:
            return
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
        unloaded = self.unloaded
        if load is None:
            assert isinstance(traffic.source, Workload)
            is_screened = self._question.gpu_types and self._question.gpus
            near_rps = rough_goodput_rps(layout, traffic.source, unloaded) if is_screened else None
            return find_goodput(layout, traffic.source, unloaded, near_rps=near_rps)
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
