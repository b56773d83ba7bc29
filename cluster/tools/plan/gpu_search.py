"""Chooses which layouts to simulate, out of every GPU type, parallel degree and ratio."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from msgspec.structs import replace

from cluster.tools.plan.advice import usd_per_hour
from cluster.tools.plan.data_sheets import DataSheet, read_data_sheet
from cluster.tools.plan.layout import Layout, UnloadedTimes
from cluster.tools.plan.question import Question
from cluster.tools.plan.screening import rough_goodput_rps
from cluster.tools.plan.search import Family, role_template
from cluster.tools.plan.worker_choices import Choice, WorkerChoices

# For each GPU type alone, and for each pair of a prefill and a decode type.
_LAYOUTS_PER_KIND = 2
# Of the layouts with prefill workers. Each GPU type's aggregated serving is simulated besides.
_MOST_SPLIT_LAYOUTS = 8
_MOST_RATIOS = 32

# A family, and a number of prefill workers.
Candidate = tuple[Family, int]


def screen(
    choices: WorkerChoices, question: Question, gpus: int
) -> tuple[list[Layout], list[Candidate]]:
    """The layouts that set the TTFT objective, and those that are worth simulating."""
    families = _families(choices, question, gpus)
    # Each GPU type's smallest worker, so that the objective does not depend on --gpus.
    largest_first = sorted(families, key=lambda family: -family.decode.tensor_parallel)
    smallest = {family.decode.accelerator: family for family in largest_first}
    reference = [family.layout(0) for family in smallest.values()]
    unloaded = UnloadedTimes([spec.engine for layout in reference for spec in layout.pools()])
    workload = question.traffic.typical

    def value(layout: Layout) -> float:
        return rough_goodput_rps(layout, workload, unloaded) / usd_per_hour(layout, question.prices)

    return reference, _shortlist(families, value)


def _families(choices: WorkerChoices, question: Question, gpus: int) -> list[Family]:
    """One for each pair of a prefill and a decode worker that can run."""
    prefills, decodes = (
        [
            choice
            for gpu, degree in product(question.gpu_types, question.degrees)
            if degree <= gpus and (choice := choices.on(template, gpu, degree)).profile
        ]
        for template in (
            replace(role_template(choices.config, role), pipeline_parallel=1)
            for role in ("prefill", "decode")
        )
    )
    families = []
    for decode, link in product(decodes, question.links_gb_per_s):
        for prefill in (None, *prefills):
            chosen = {"decode": decode} | ({"prefill": prefill} if prefill else {})
            config = choices.config_for(list(chosen.values()))
            estimates = {name: each.profile for name, each in chosen.items() if each.profile}
            prefill_pool = prefill.pool if prefill else None
            families.append(Family(config, prefill_pool, decode.pool, link, gpus, estimates))
    return families


def _shortlist(families: Sequence[Family], value: Callable[[Layout], float]) -> list[Candidate]:
    """The most promising layouts by `value`, with every combination of GPU types given a chance."""
    kinds: dict[object, list[tuple[float, Candidate]]] = defaultdict(list)
    for family in families:
        prefill_gpu = family.prefill and family.prefill.accelerator
        kind = prefill_gpu, family.decode.accelerator, family.link_gb_per_s
        # Each family has one entry, so that the runner-up has other degrees.
        counts = family.prefill_counts()[1:] if family.prefill else range(1)
        tried = counts[:: max(1, len(counts) // _MOST_RATIOS)]
        if scores := {count: value(family.layout(count)) for count in tried}:
            best = max(scores, key=scores.__getitem__)
            kinds[kind].append((scores[best], (family, best)))
    # Every kind's best layout comes before any kind's second best.
    ranked = sorted(
        (
            (place, -score, candidate)
            for scored in kinds.values()
            for place, (score, candidate) in enumerate(sorted(scored, key=lambda each: -each[0]))
            if place < _LAYOUTS_PER_KIND
        ),
        key=lambda each: each[:2],
    )
    unsplit = [candidate for _, _, candidate in ranked if not candidate[1]]
    split = [candidate for _, _, candidate in ranked if candidate[1]]
    return unsplit + split[:_MOST_SPLIT_LAYOUTS]


def neighbours(candidate: Candidate) -> list[Candidate]:
    """With somewhat fewer and somewhat more prefill workers."""
    family, count = candidate
    stride = max(1, count // 8)
    possible = family.prefill_counts()[1:]
    return [(family, each) for each in (count - stride, count + stride) if each in possible]


def configured_layouts(
    choices: WorkerChoices, gpu_types: Sequence[DataSheet], links_gb_per_s: Sequence[float]
) -> Iterator[Layout]:
    """The configuration's own pools. Those that name no accelerator are tried on each GPU type."""
    pools = choices.config.deployed_pools()
    given = {gpu.name.upper(): gpu for gpu in gpu_types}
    is_settled = all(pool.accelerator for pool in pools.values())
    for default in gpu_types[:1] if is_settled else gpu_types:
        chosen: dict[str, Choice] = {}
        for name, pool in pools.items():
            wanted = pool.accelerator or default.name
            gpu = given.get(wanted.upper()) or read_data_sheet(wanted)
            chosen[name] = choices.on(pool, gpu, pool.tensor_parallel)
        estimates = {name: each.profile for name, each in chosen.items() if each.profile}
        if len(estimates) == len(pools):
            config = choices.config_for(list(chosen.values()))
            config = replace(config, pools={name: each.pool for name, each in chosen.items()})
            yield from (Layout(config, link, estimates) for link in links_gb_per_s)
