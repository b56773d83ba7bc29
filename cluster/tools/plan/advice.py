"""Describes simulated runs: their names, what each costs, how they rank, and notes on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cluster.tools.plan.caveats import TCP_GB_PER_S
from cluster.tools.plan.data_sheets import DATA_SHEETS, DataSheet
from cluster.tools.plan.layout import Layout
from cluster.tools.report.report import Run, number
from cluster.tools.traffic.summary import GOODPUT_ATTAINMENT
from protocol.errors import SetupError
from worker.settings import EngineSpec, PoolSettings

_SHOWN_DECISIONS = 30


@dataclass(frozen=True)
class Prices:
    """In dollars for a GPU-hour."""

    default: float = 3.0
    by_profile: Mapping[str, float] = field(default_factory=dict)
    by_gpu: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def given(cls, profiles: Sequence[str], prices: Sequence[float]) -> "Prices":
        if len(prices) <= 1:
            return cls(prices[0]) if prices else cls()
        if len(prices) != len(profiles):
            raise SetupError("give one --price, or one for each --profile")
        return cls(by_profile=dict(zip(profiles, prices, strict=True)))

    @classmethod
    def of_gpus(cls, gpu_types: Sequence[DataSheet], prices: Sequence[float]) -> "Prices":
        if len(prices) == 1:
            return cls(prices[0])
        if prices and len(prices) != len(gpu_types):
            raise SetupError("give one --price, or one for each --gpu")
        # A configured pool may name a GPU that is not among `gpu_types`.
        sheets = (*DATA_SHEETS.values(), *gpu_types)
        listed = {gpu.name: gpu.usd_per_hour or cls.default for gpu in sheets}
        given = zip((gpu.name for gpu in gpu_types), prices, strict=False)
        return cls(by_gpu=listed | dict(given))

    def of(self, engine: EngineSpec) -> float:
        of_gpu = self.by_gpu.get(engine.pool.accelerator or "", self.default)
        return self.by_profile.get(_profile_name(engine) or "", of_gpu)


def usd_per_hour(layout: Layout, prices: Prices) -> float:
    engines = [spec.engine for spec in layout.pools()]
    return sum(each.pool.min_replicas * each.gpus * prices.of(each) for each in engines)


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
                *([f"TP{engine.gpus:g}"] if layout.estimates else []),
            ]
        )
        for engine in engines
    ) + (f", {layout.link_gb_per_s:g} GB/s" if name_link else "")
    hourly_usd = usd_per_hour(layout, prices)
    summary = run.summary
    if gpu_hours:
        usd = sum(gpu_hours[spec.pool_name] * prices.of(spec.engine) for spec in layout.pools())
        # Too short a run rounds to no GPU-hours.
        hourly_usd = usd * 3600 / summary.duration_s if usd else hourly_usd

    def usd_per_million(per_s: float) -> float | None:
        return round(hourly_usd / 3600 / per_s * 1e6, 5) if per_s else None

    auto_prefill = sum(run.details.get("auto_prefill_workers", {}).values())
    run.details = {
        "prefill": layout.workers("prefill") + auto_prefill,
        "decode": layout.workers("decode") + max(0, layout.workers("auto") - auto_prefill),
        "profiles": {spec.pool_name: _profile_name(spec.engine) for spec in layout.pools()},
        "gpus": {s.pool_name: s.engine.profile and s.engine.profile.gpu for s in layout.pools()},
        "gpus_per_worker": {spec.pool_name: spec.engine.gpus for spec in layout.pools()},
        "step_times": _step_times(engines),
        "link_gb_per_s": layout.link_gb_per_s,
        "usd_per_hour": float(f"{hourly_usd:.6g}"),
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
        f"TCP, for which others have published {TCP_GB_PER_S} GB/s (--link {TCP_GB_PER_S})"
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


def _step_times(engines: Sequence[EngineSpec]) -> str:
    """The least certain of the pools' sources."""
    sources = {engine.profile.source if engine.profile else "assumed" for engine in engines}
    return next(each for each in ("assumed", "estimate", "measured") if each in sources)


def _bounds(pool: PoolSettings) -> str:
    least, most = pool.min_replicas, pool.most_replicas
    return f"{least}-{most}" if most > least else str(least)


def _profile_name(engine: EngineSpec) -> str | None:
    return engine.pool.profile or engine.sim.profile


def _short_gpu_name(name: str) -> str:
    return next((word for word in name.split() if any(map(str.isdigit, word[1:]))), name)
