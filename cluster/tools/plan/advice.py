"""Turns simulated runs into a choice: what each costs, which is best, and its configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import yaml

from cluster.config.schema import Config
from cluster.tools.plan.layout import Layout
from cluster.tools.report.report import Report, Run, number
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from cluster.tools.traffic.traffic import Traffic
from protocol.errors import SetupError
from worker.settings import EngineSpec, PoolSettings

_SHOWN_DECISIONS = 30


@dataclass(frozen=True)
class Prices:
    """In dollars for a GPU-hour."""

    default: float = 3.0
    by_profile: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def given(cls, profiles: Sequence[str], prices: Sequence[float]) -> "Prices":
        if len(prices) <= 1:
            return cls(prices[0]) if prices else cls()
        if len(prices) != len(profiles):
            raise SetupError("give one --price, or one for each --profile")
        return cls(by_profile=dict(zip(profiles, prices, strict=True)))

    def of(self, engine: EngineSpec) -> float:
        return self.by_profile.get(_profile_name(engine) or "", self.default)


def describe(run: Run, layout: Layout, prices: Prices, name_link: bool) -> None:
    """Give a run its label, and the layout's part of its details."""
    engines = [spec.engine for spec in layout.pools()]
    is_split = len({engine.pool.role for engine in engines}) > 1 or layout.changes_roles
    gpu_hours = run.details.get("pool_gpu_hours")
    run.label = " + ".join(
        " ".join(
            [
                _bounds(engine.pool) if gpu_hours else str(engine.pool.min_replicas),
                engine.pool.role if is_split else "unsplit",
                *([_short_gpu_name(engine.profile.gpu)] if engine.profile else []),
            ]
        )
        for engine in engines
    ) + (f", {layout.link_gb_per_s:g} GB/s" if name_link else "")
    usd_per_hour = sum(e.pool.min_replicas * e.gpus * prices.of(e) for e in engines)
    summary = run.summary
    if gpu_hours:
        usd = sum(gpu_hours[spec.pool_name] * prices.of(spec.engine) for spec in layout.pools())
        # Too short a run rounds to no GPU-hours.
        usd_per_hour = usd * 3600 / summary.duration_s if usd else usd_per_hour

    def usd_per_million(per_s: float) -> float | None:
        return round(usd_per_hour / 3600 / per_s * 1e6, 5) if per_s else None

    auto_prefill = sum(run.details.get("auto_prefill_workers", {}).values())
    run.details = {
        "prefill": layout.workers("prefill") + auto_prefill,
        "decode": layout.workers("decode") + max(0, layout.workers("auto") - auto_prefill),
        "profiles": {spec.pool_name: _profile_name(spec.engine) for spec in layout.pools()},
        "link_gb_per_s": layout.link_gb_per_s,
        "usd_per_hour": float(f"{usd_per_hour:.6g}"),
        "usd_per_million_tokens": usd_per_million(summary.total_tokens_per_s),
        "usd_per_million_output_tokens": usd_per_million(summary.output_tokens_per_s),
    } | run.details


def merit(run: Run) -> tuple[bool, float, float]:
    """A sort key: meeting the SLOs first, then goodput per dollar, then low latency."""
    summary = run.summary
    if summary.slo_attainment < GOODPUT_ATTAINMENT:
        return False, summary.slo_attainment, summary.completed
    # Rounded to two digits, so that latency decides among layouts that all keep up with a trace.
    value = float(f"{summary.goodput_rps / run.details['usd_per_hour']:.1e}")
    mean_tokens = summary.output_tokens_per_s * summary.slo_attainment / summary.goodput_rps
    latency_ms = (summary.ttft_ms.mean or 0) + (summary.tpot_ms.mean or 0) * mean_tokens
    return True, value, -latency_ms


def conclude(report: Report, results: Sequence[tuple[Layout, Run]], traffic: Traffic) -> None:
    layout, run = max(results, key=lambda result: merit(result[1]))
    summary = run.summary
    report.details["recommended"] = None
    context_tokens = max(each.max_context_tokens() for each, _ in results)
    lengths = [request.prompt_tokens + request.output_tokens for request in traffic.sample]
    too_long = sum(length > context_tokens for length in lengths)
    if too_long > (1 - GOODPUT_ATTAINMENT) * len(lengths):
        report.conclusion = (
            f"No layout can serve this workload: its requests need up to {max(lengths):,} tokens "
            f"of context, and a worker has room for {context_tokens:,}."
        )
    elif summary.slo_attainment < GOODPUT_ATTAINMENT:
        report.conclusion = (
            "No layout can serve this workload within its SLOs: at best "
            f"{summary.slo_attainment:.0%} of requests meet them ({run.label}), where "
            f"{GOODPUT_ATTAINMENT:.0%} must. It needs more or faster GPUs, or looser SLOs."
        )
    else:
        report.conclusion = (
            f"Use {run.label}: goodput of {number(summary.goodput_rps)} requests/s, "
            f"at ${number(run.details['usd_per_million_tokens'])} per million tokens."
        )
        document = _without_defaults(layout.config)
        report.config_yaml = yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
        report.details["recommended"] = {"label": run.label, "config": document}


def timing_notes(layouts: Sequence[Layout], prices: Prices) -> list[str]:
    notes = []
    for engine in (spec.engine for layout in layouts for spec in layout.pools()):
        if (profile := engine.profile) is None:
            timing = (
                f"no profile is set, so this assumes {engine.sim.step_ms:g} ms per step and "
                f"{engine.sim.prefill_tokens_per_s:,g} prompt tokens/s"
            )
        else:
            source = "measured" if profile.source == "measured" else "an estimate"
            timing = f"{profile.model} on {profile.gpu} ({profile.engine}), {source}"
        notes.append(f"Timing: {timing}; priced at ${prices.of(engine):.2f} per GPU-hour")
    links = dict.fromkeys(f"{layout.link_gb_per_s:g}" for layout in layouts)
    link_note = (
        f"KV transfer: {', '.join(links)} GB/s per worker. Without RDMA or CUDA IPC, KV goes over "
        "TCP, for which others have published 0.5 GB/s (--link 0.5)"
    )
    return [*dict.fromkeys(notes), link_note]


def scaling_notes(layout: Layout, run: Run) -> list[str]:
    if not layout.is_elastic:
        return []
    if (decisions := run.details.get("decisions")) is None:
        return ["Pools stay at min_replicas in this search; give --rate or --trace to scale them"]
    return [
        f"Scaling {run.label}, with cold starts of {run.details['cold_start_s']:g} s: "
        f"{number(run.details['gpu_hours'])} GPU-hours, {len(decisions):,} decision(s)",
        *_timeline("{pool} from {from_replicas} to {to_replicas}: {reason}", decisions),
    ]


def role_notes(run: Run) -> list[str]:
    if (changes := run.details.get("role_changes")) is None:
        return []
    prefill = sum(run.details["auto_prefill_workers"].values())
    return [
        f"Roles of {run.label}: {prefill} prefill worker(s) at the end, "
        f"and {len(changes):,} role change(s) during the measurement",
        *_timeline("{worker} from {from_role} to {to_role}: {reason}", changes),
    ]


def _timeline(template: str, events: Sequence[Mapping[str, Any]]) -> list[str]:
    shown = events[:_SHOWN_DECISIONS]
    lines = [f"  {each['at_s']:,.0f} s: {template.format(**each)}" for each in shown]
    if len(events) > len(lines):
        lines.append(f"  and {len(events) - len(lines):,} more, which --json lists")
    return lines


def _bounds(pool: PoolSettings) -> str:
    least, most = pool.min_replicas, pool.most_replicas
    return f"{least}-{most}" if most > least else str(least)


def _profile_name(engine: EngineSpec) -> str | None:
    return engine.pool.profile or engine.sim.profile


def _short_gpu_name(name: str) -> str:
    return next((word for word in name.split() if any(map(str.isdigit, word[1:]))), name)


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
