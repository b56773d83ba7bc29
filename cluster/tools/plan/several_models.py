"""Simulates a configuration with `models`: a cluster for each, under one scaling policy."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from cluster.autoscaling.budget import check_gpu_budget
from cluster.autoscaling.rules import Rules, Size
from cluster.autoscaling.scaler import Scaler, Verdict
from cluster.config.schema import Config
from cluster.tools.plan.advice import describe, scaling_notes, timing_notes
from cluster.tools.plan.caveats import link_warnings, worker_warnings, wrong_timing
from cluster.tools.plan.fleet import Elasticity
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.model_loads import assign_models, parse_rates, phased_requests
from cluster.tools.plan.question import Question
from cluster.tools.plan.replay import SimulatedCluster, simulate_quietly
from cluster.tools.report.output import Progress
from cluster.tools.report.report import Report, Run, number
from cluster.tools.traffic.drive import drive
from cluster.tools.traffic.request import Outcome, Request
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.traffic import describe_objectives
from cluster.tools.traffic.workloads import Workload
from protocol.demand import Demand
from protocol.errors import SetupError


def plan_models(question: Question, model_rates: Sequence[str], phase_s: float) -> Report:
    """The report has a run for each model that got any requests."""
    config, prices, cold_start_s = question.config, question.prices, question.cold_start_s
    requests, description = _requests(question, model_rates, phase_s)
    (link_gb_per_s,) = question.links_gb_per_s
    check_gpu_budget(config)
    layouts = {name: Layout(each, link_gb_per_s) for name, each in config.by_model().items()}
    shared = _SharedPolicy(_rules(config, layouts), len(layouts))
    scaled = {
        name: Elasticity(cold_start_s, partial(_ModelPolicy, shared, name)) for name in layouts
    }
    progress = Progress("Requests simulated", len(requests))
    outcomes = simulate_quietly(
        _replay(layouts, scaled, assign_models(config, requests), progress.advance)
    )
    report = Report("Simulated", [f"Workload: {description}"], [])
    report.notes += [f"{n} {describe_objectives(each.config.slo)}" for n, each in layouts.items()]
    report.notes += timing_notes(list(layouts.values()), prices)
    for name, layout in layouts.items():
        if not outcomes[name]:
            report.notes.append(f"{name} got no requests")
            continue
        run = Run.of("", outcomes[name], layout.config.slo.tpot_ms)
        run.details = {"model": name} | scaled[name].details()
        describe(run, layout, prices, name_link=False)
        run.label = f"{name}: {run.label}"
        report.runs.append(run)
        report.notes += scaling_notes(layout, run)
    gpu_hours = sum(hours for each in scaled.values() for hours in each.gpu_hours.values())
    report.details = {
        "simulated": True,
        "gpu_hours": round(gpu_hours, 6),
        "peak_gpus": shared.peak_gpus,
    }
    mismatches = [
        f"models.{name}: {reason}"
        for name, each in layouts.items()
        for reason in wrong_timing([each], replace(question, config=each.config).names_model)
    ]
    every = list(layouts.values())
    report.warnings = [*mismatches, *worker_warnings(every), *link_warnings(every)]
    report.conclusion = (
        "Nothing can be concluded, because the step times are not those of the models."
        if mismatches
        else _conclusion(report.runs, gpu_hours, shared.peak_gpus)
    )
    return report


def _requests(
    question: Question, model_rates: Sequence[str], phase_s: float
) -> tuple[list[Request], str]:
    """The requests, and a description of them."""
    traffic, load = question.traffic, question.load
    if not question.config.models:
        raise SetupError("--model-rate needs a configuration with `models`; use --rate")
    if question.gpus or question.gpu_types or question.profiles or len(question.links_gb_per_s) > 1:
        raise SetupError(
            "with `models`, baton plan simulates the file's own pools and profiles, "
            "so it takes no --gpus, --gpu or --profile, and at most one --link"
        )
    if model_rates and load is None and isinstance(traffic.source, Workload):
        rates = parse_rates(model_rates)
        description = f"{traffic}; {', '.join(model_rates)} req/s, in phases of {phase_s:g} s"
        return phased_requests(traffic.source, rates, phase_s), description
    if model_rates or load is None or load.concurrency:
        raise SetupError(
            "with `models`, give either --model-rate for each model, "
            "or a --trace whose requests have a `model`"
        )
    return traffic.requests(load), f"{traffic}; {load}"


async def _replay(
    layouts: Mapping[str, Layout],
    scaled: Mapping[str, Elasticity],
    requests: Sequence[Request],
    on_outcome: Callable[[], None],
) -> dict[str, list[Outcome]]:
    clusters = {n: SimulatedCluster(each, elasticity=scaled[n]) for n, each in layouts.items()}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in layouts}

    async def send(request: Request) -> Outcome:
        outcome = await clusters[request.model].send(request)
        outcomes[request.model].append(outcome)
        return outcome

    for cluster in clusters.values():
        await cluster.start()
    async with asyncio.TaskGroup() as group:
        controls = [group.create_task(cluster.control()) for cluster in clusters.values()]
        await drive(requests, send, on_outcome=on_outcome)
        for control in controls:
            control.cancel()
    return outcomes


def _rules(config: Config, layouts: Mapping[str, Layout]) -> Rules:
    routers = [replace(layout.router(), model_key=name) for name, layout in layouts.items()]
    pools = [replace(s, model_key=name) for name, each in layouts.items() for s in each.pools()]
    return Rules.of_models(routers, pools, config.autoscaling)


class _SharedPolicy:
    """Decides once every model has reported, and gives each its verdicts when it next asks."""

    def __init__(self, rules: Rules, models: int) -> None:
        self.peak_gpus = 0.0
        self._rules = rules
        self._models = models
        self._scaler = Scaler()
        self._sizes: dict[str, Size] = {}
        self._reports: dict[str, Sequence[Demand]] = {}
        self._verdicts: dict[str, Verdict] = {}

    def exchange(
        self, model: str, now_s: float, sizes: Mapping[str, Size], reports: Sequence[Demand]
    ) -> dict[str, Verdict]:
        verdicts = {name: self._verdicts[name] for name in sizes if name in self._verdicts}
        for name, size in sizes.items():
            # As the pool will be, once the caller has carried the verdict out.
            target = verdicts[name].replicas if name in verdicts else size.target
            self._sizes[name] = replace(size, target=target, running=min(size.running, target))
        self._reports[model] = reports
        if len(self._reports) == self._models:
            self._decide(now_s)
        return verdicts

    def _decide(self, now_s: float) -> None:
        by_router = [
            Demand({name: pool for each in reports for name, pool in each.pools.items()})
            for reports in zip(*self._reports.values(), strict=True)
        ]
        self._verdicts = self._scaler.decide(now_s, self._rules, self._sizes, by_router)
        self._reports = {}
        gpus = sum(
            size.target * self._rules.pools[n].worker_gpus for n, size in self._sizes.items()
        )
        self.peak_gpus = max(self.peak_gpus, gpus)


class _ModelPolicy:
    """One model's view of the shared policy."""

    def __init__(self, shared: _SharedPolicy, model: str) -> None:
        self._shared = shared
        self._model = model

    def decide(
        self, now_s: float, rules: Rules, sizes: Mapping[str, Size], reports: Sequence[Demand]
    ) -> dict[str, Verdict]:
        return self._shared.exchange(self._model, now_s, sizes, reports)


def _conclusion(runs: Sequence[Run], gpu_hours: float, peak_gpus: float) -> str:
    used = f"The models use {number(gpu_hours)} GPU-hours, and at most {peak_gpus:g} GPUs at once."
    short = [
        f"{run.details['model']} ({run.summary.slo_attainment:.0%})"
        for run in runs
        if run.summary.slo_attainment < GOODPUT_ATTAINMENT
    ]
    if not short:
        return (
            f"{used} Each serves {GOODPUT_ATTAINMENT:.0%} or more of its requests within its SLOs."
        )
    return f"{used} Too few requests meet the SLOs of {', '.join(short)}."
