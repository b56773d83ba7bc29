"""Says which layout to use and why, or why none can be recommended."""

from collections.abc import Sequence
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from cluster.config.schema import Config
from cluster.render.settings import DeploySettings
from cluster.tools.plan.advice import merit
from cluster.tools.plan.caveats import (
    link_warnings,
    profiled_model,
    refusal_warnings,
    worker_warnings,
    wrong_timing,
)
from cluster.tools.plan.layout import Layout
from cluster.tools.plan.question import Question
from cluster.tools.report.report import Report, Run, number
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from router.settings import SloSettings
from worker.settings import PoolSettings

_ESTIMATE_COMMENT = "# Chosen from estimated step times. Measure them with `baton profile`.\n"


def conclude(report: Report, results: Sequence[tuple[Layout, Run]], question: Question) -> None:
    layouts = [layout for layout, _ in results]
    layout, run = max(results, key=lambda result: merit(result[1]))
    mismatches = wrong_timing(layouts, question.names_model)
    report.warnings = [*mismatches, *worker_warnings(layouts), *link_warnings(layouts)]
    report.details["recommended"] = None
    if mismatches:
        report.conclusion = "No layout is recommended, because the step times are not the model's."
    elif obstacle := _obstacle(layouts, run, question):
        report.conclusion = obstacle
    else:
        report.best = run
        report.warnings[:0] = refusal_warnings(layout.config)
        report.conclusion = f"{_choice(run)} {_reason(layout, report.runs)}"
        model = layout.config.model if question.names_model else profiled_model(layout)
        config = replace(layout.config, deploy=_deploy_of_own_pools(layout.config))
        document = {"model": model} | _without_defaults(config)
        comment = _ESTIMATE_COMMENT if run.details["step_times"] == "estimate" else ""
        report.config_yaml = comment + yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        report.details["recommended"] = {"label": run.label, "config": document}


def _obstacle(layouts: Sequence[Layout], best: Run, question: Question) -> str | None:
    context_tokens = max(each.max_context_tokens() for each in layouts)
    lengths = [each.prompt_tokens + each.output_tokens for each in question.traffic.sample]
    too_long = sum(length > context_tokens for length in lengths)
    if too_long > (1 - GOODPUT_ATTAINMENT) * len(lengths):
        return (
            f"No layout can serve this workload: its requests need up to {max(lengths):,} tokens "
            f"of context, and a worker has room for {context_tokens:,}."
        )
    if (attainment := best.summary.slo_attainment) >= GOODPUT_ATTAINMENT:
        return None
    by_estimate = "by estimate, " if best.details["step_times"] == "estimate" else ""
    if layouts[0].config.slo == SloSettings():
        return (
            f"No layout can serve this workload: {by_estimate}at best {attainment:.0%} of requests "
            f"complete ({best.label}), where {GOODPUT_ATTAINMENT:.0%} must. It needs more or "
            "faster GPUs."
        )
    return (
        f"No layout can serve this workload within its SLOs: {by_estimate}at best "
        f"{attainment:.0%} of requests meet them ({best.label}), where {GOODPUT_ATTAINMENT:.0%} "
        "must. It needs more or faster GPUs, or looser SLOs."
    )


def _choice(run: Run) -> str:
    goodput = "estimated goodput" if run.details["step_times"] == "estimate" else "goodput"
    return (
        f"Use {run.label}: {goodput} of {number(run.summary.goodput_rps)} requests/s, "
        f"at ${number(run.details['usd_per_million_tokens'])} per million tokens."
    )


def _reason(layout: Layout, runs: Sequence[Run]) -> str:
    has_slo = layout.config.slo != SloSettings()
    outcome = "meet the SLOs" if has_slo else "complete"
    passes = f"at least {GOODPUT_ATTAINMENT:.0%} of requests {outcome}"
    passing = sum(run.summary.slo_attainment >= GOODPUT_ATTAINMENT for run in runs)
    if len(runs) == 1:
        reason = f"It is the only layout that was simulated, and {passes}."
    elif passing == 1:
        reason = f"Of the {len(runs)} layouts simulated, it is the only one in which {passes}."
    else:
        reason = (
            f"It has the most goodput per dollar of the {passing} simulated layouts in which "
            f"{passes}. Layouts that tie to two digits are ranked by their mean latency."
        )
    if has_slo:
        return reason
    return f"{reason} The configuration sets no `slo`, so a request counts however slow it is."


def _deploy_of_own_pools(config: Config) -> DeploySettings:
    """A search may leave out a pool, and the renderers refuse nodes for a missing pool."""
    nodes = config.deploy.pools
    kept = {name: node for name, node in nodes.items() if name in config.pools}
    for name, node in kept.items():
        if (owner := node.share_nodes_with) in nodes and owner not in kept:
            kept[name] = nodes[owner]
    return replace(config.deploy, pools=kept)


def _without_defaults(config: Config) -> dict[str, Any]:
    def changed(value: dict[str, Any], default: dict[str, Any]) -> dict[str, Any]:
        return {
            key: changed(each, default[key])
            if key != "pools" and _are_sections(each, default.get(key))
            else each
            for key, each in value.items()
            if each != default.get(key)
        }

    document = changed(_plain(config), _plain(Config()))
    document["pools"] = {
        name: {"role": pool.role, "min_replicas": pool.min_replicas}
        | changed(_plain(pool), _plain(PoolSettings(role=pool.role)))
        for name, pool in config.pools.items()
    }
    return document


def _are_sections(*values: object) -> bool:
    return all(isinstance(value, dict) for value in values)


def _plain(settings: msgspec.Struct) -> dict[str, Any]:
    """By way of JSON, which leaves no tuple for YAML to refuse."""
    plain: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    return plain
