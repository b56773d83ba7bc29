"""Puts the histories of all routers together: `/v1/cluster/activity`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from router.dispatch.request_state import Trace
from router.observability.metrics.counts import LATEST_PATHS, was_handed_off
from router.observability.metrics.histogram import quantile_s
from router.observability.metrics.history import SLOT_S, SUMMARY_S, Recent, Slot


def describe_activity(histories: Sequence[Recent], now_unix_s: float) -> dict[str, Any]:
    by_end: defaultdict[int, list[Slot]] = defaultdict(list)
    for history in histories:
        for slot in history.slots:
            by_end[slot.end_unix_s].append(slot)
    ends = sorted(by_end)
    last_minute = [end for end in ends if end > now_unix_s - SUMMARY_S]
    by_model: defaultdict[str, list[Slot]] = defaultdict(list)
    for history in histories:
        for name, slots in history.models.items():
            by_model[name] += [slot for slot in slots if slot.end_unix_s in last_minute]
    return {
        "waiting_requests": sum(each.waiting_requests for each in histories),
        "waiting_tokens": sum(each.waiting_tokens for each in histories),
        "last_minute": _figures(
            [slot for end in last_minute for slot in by_end[end]], SLOT_S * len(last_minute)
        ),
        "models": {n: _figures(slots, SLOT_S * len(last_minute)) for n, slots in by_model.items()},
        "points": [{"unix_time_s": end} | _figures(by_end[end], SLOT_S) for end in ends],
        "paths": _latest(path for each in histories for path in each.paths),
        "hand_offs": _latest(path for each in histories for path in _hand_offs(each)),
    }


def _hand_offs(history: Recent) -> list[tuple[float, Trace]]:
    """During an upgrade, an old router's hand-offs are only to be found among its paths."""
    return history.hand_offs or [path for path in history.paths if was_handed_off(path[1])]


def _latest(paths: Iterable[tuple[float, Trace]]) -> list[dict[str, Any]]:
    newest_first = sorted(paths, key=lambda path: -path[0])[:LATEST_PATHS]
    return [{"unix_time_s": at_s} | asdict(trace) for at_s, trace in newest_first]


def _figures(slots: Sequence[Slot], seconds: int) -> dict[str, Any]:
    """Buckets are added up first: there is no way to combine two routers' quantiles."""
    totals: Counter[str] = Counter()
    histograms: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for slot in slots:
        totals.update(slot.totals)
        for name, counts in slot.histograms.items():
            histograms[name].update(counts)
    sequences = totals["split"] + totals["local"]
    figures: dict[str, Any] = {
        "requests_per_s": _ratio(sequences, seconds),
        "tokens_per_s": _ratio(totals["completion_tokens"], seconds),
        "hit_rate": _ratio(totals["cached_tokens"], totals["prompt_tokens"]),
        "split_rate": _ratio(totals["split"], sequences),
        **{name: totals[name] for name in ("migrations", "refusals", "failures")},
    }
    for name in ("first_token", "inter_token", "queue", "transfer"):
        quantiles = {f"p{rank}": quantile_s(histograms[name], rank / 100) for rank in (50, 95)}
        figures[f"{name}_ms"] = {key: s and round(1e3 * s, 2) for key, s in quantiles.items()}
    return figures


def _ratio(part: int, whole: int) -> float | None:
    return round(part / whole, 4) if whole else None
