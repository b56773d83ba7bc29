"""Simulates each layout in question, and says which to use."""

from msgspec.structs import replace

from cluster.autoscaling.budget import check_gpu_budget
from cluster.config.schema import Config
from cluster.tools.plan.advice import merit, role_notes, scaling_notes, timing_notes
from cluster.tools.plan.conclusion import conclude
from cluster.tools.plan.gpu_search import configured_layouts, neighbours, screen
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.question import Question
from cluster.tools.plan.runner import Runner
from cluster.tools.plan.search import Family, counts_between, families
from cluster.tools.plan.worker_choices import WorkerChoices
from cluster.tools.report.report import Report, number
from cluster.tools.traffic.traffic import describe_objectives
from protocol.errors import SetupError
from router.settings import SloSettings

# A search for the highest rate has no end without objectives.
SEARCH_SLO = SloSettings(ttft_ms=500, ttft_slowdown=5, tpot_ms=50)


def plan(question: Question) -> Report:
    config = question.config
    if question.load is None and config.slo == SloSettings():
        config = replace(config, slo=SEARCH_SLO)
    if question.gpus is None:
        check_gpu_budget(config)
    if question.gpu_types:
        return _plan_from_estimates(config, question)
    if question.gpus is None:
        runner = _simulate(question, _own_layouts(config, question))
    else:
        runner = _search_ratios(config, question, question.gpus)
    return _report(config, question, runner)


def _plan_from_estimates(config: Config, question: Question) -> Report:
    longest_tokens = max(r.prompt_tokens + r.output_tokens for r in question.traffic.sample)
    choices = WorkerChoices(config, longest_tokens)
    if question.gpus is None:
        layouts = configured_layouts(choices, question.gpu_types, question.links_gb_per_s)
        runner = _simulate(question, list(layouts))
    else:
        runner = _search_gpus(choices, question, question.gpus)
    if runner.results:
        report = _report(config, question, runner)
    else:
        conclusion = (
            f"{config.model} cannot run on these GPUs, for the reasons below. It needs more or "
            "larger GPUs, a higher tensor parallel degree or a lower precision."
        )
        report = Report("Estimated", [], [], conclusion, details={"recommended": None})
    report.notes += choices.notes()
    report.details["estimates"] = [each.details() for each in choices.considered]
    return report


def _report(config: Config, question: Question, runner: Runner) -> Report:
    results = sorted(runner.results.values(), key=lambda result: result[0].workers("prefill"))
    objectives = describe_objectives(config.slo)
    if config.slo.ttft_slowdown:
        tokens = question.traffic.typical.prompt_tokens
        objective_s = config.slo.first_token_s(runner.unloaded.first_token_s(tokens)) or 0
        objectives += f". A prompt of {tokens:,} tokens has {number(objective_s * 1e3)} ms"
    notes = [
        f"Workload: {question.traffic}; "
        f"{question.load or 'each layout at the highest rate that meets the SLOs'}",
        objectives,
        *timing_notes([layout for layout, _ in results], question.prices),
        *(note for layout, run in results for note in scaling_notes(layout, run)),
        *(note for _, run in results for note in role_notes(run)),
    ]
    title = "Simulated, with estimated step times" if question.gpu_types else "Simulated"
    report = Report(title, notes, [run for _, run in results], details={"simulated": True})
    conclude(report, results, question)
    return report


def _simulate(question: Question, layouts: list[Layout]) -> Runner:
    runner = Runner(question, layouts)
    runner.run(layouts)
    return runner


def _own_layouts(config: Config, question: Question) -> list[Layout]:
    def on(profile: str) -> Config:
        pools = {name: replace(pool, profile=profile) for name, pool in config.pools.items()}
        return replace(config, pools=pools)

    configs = [on(profile) for profile in question.profiles] or [config]
    return [Layout(each, link) for each in configs for link in question.links_gb_per_s]


def _search_ratios(config: Config, question: Question, gpus: int) -> Runner:
    found = families(config, gpus, question.profiles, question.links_gb_per_s)
    tried: list[tuple[Family, list[int]]] = [
        (family, family.first_counts()) for family in found if family.prefill_counts()
    ]
    if not tried:
        raise SetupError(f"--gpus {gpus} is too few: one worker needs more than {gpus} GPU(s)")
    runner = _simulate(question, [family.layout(n) for family, counts in tried for n in counts])
    while True:
        layouts: list[Layout] = []
        for family, counts in tried:
            merits = {n: merit(runner.result(family.layout(n))) for n in counts}
            more = counts_between(
                max(merits, key=merits.__getitem__), counts, family.prefill_counts()
            )
            counts += more
            layouts += map(family.layout, more)
        if not layouts:
            return runner
        runner.run(layouts)


def _search_gpus(choices: WorkerChoices, question: Question, gpus: int) -> Runner:
    """Simulates the layouts that look best by arithmetic, and then the ratios near the winner's."""
    if min(question.degrees) > gpus:
        raise SetupError(f"--gpus {gpus} is too few: one worker needs {min(question.degrees)} GPUs")
    reference, candidates = screen(choices, question, gpus)
    runner, tried = Runner(question, reference), []
    while candidates:
        runner.run([family.layout(count) for family, count in candidates])
        tried += candidates
        best = max(tried, key=lambda each: merit(runner.result(each[0].layout(each[1]))))
        candidates = [each for each in neighbours(best) if each not in tried]
    return runner
