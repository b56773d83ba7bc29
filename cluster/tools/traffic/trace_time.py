"""Settles the unit of a trace's timestamps, and says when it is in doubt."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

from cluster.tools.traffic.trace_row import NumberedRow, TimeUnit
from protocol.errors import SetupError
from protocol.text_file import line_error

_PER_SECOND: dict[TimeUnit, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
# A longer gap suggests timestamps in another unit, and would take hours to simulate.
_LONGEST_GAP_S = 24 * 3600
# Seconds that are read as milliseconds seldom come to less than this.
_SUSPECT_RPS = 50
# Unix time from 2017 to 2065.
_RECENT_S = (1.5e9, 3e9)


def parse_time_unit(text: str) -> TimeUnit:
    for unit in _PER_SECOND:
        if text.lower() in (unit, _NAMES[unit]):
            return unit
    raise SetupError(f"--time-unit is {text!r}, but must be one of: {', '.join(_PER_SECOND)}")


def arrivals_s(
    path: Path, rows: Sequence[NumberedRow], given: TimeUnit | None, warn: Callable[[str], None]
) -> list[float]:
    """When each of the sorted rows arrives, from 0 s."""
    first = rows[0]
    if odd := next((each for each in rows if each.is_dated != first.is_dated), None):
        raise line_error(path, odd.line, "some timestamps are dates, and others are numbers")
    if first.is_dated and given:
        raise SetupError(f"{path} has dates for timestamps, so it takes no --time-unit")
    known = "s" if first.is_dated else given or next((r.unit for r in rows if r.unit), None)
    unit = known or "ms"
    times_s = [(each.row.timestamp - first.row.timestamp) / _PER_SECOND[unit] for each in rows]
    for row, (before_s, at_s) in zip(rows[1:], pairwise(times_s), strict=True):
        if at_s - before_s > _LONGEST_GAP_S:
            cause = "this timestamp is more than a day after the previous request's"
            hint = f"; if the timestamps are not in {_NAMES[unit]}, give their --time-unit"
            raise line_error(path, row.line, cause if first.is_dated else cause + hint)
    is_stated = given or first.is_dated
    if not is_stated and times_s[-1] and (doubt := _doubt(rows, unit, times_s[-1])):
        evidence, other = doubt
        source = "its keys suggest" if known else "in Mooncake's format"
        warn(
            f"The unit of time in {path.name} is ambiguous. Its timestamps were read as "
            f"{_NAMES[unit]}, as {source}, but {evidence}. If they are in "
            f"{_NAMES[other]}, pass --time-unit {other}. If not, pass --time-unit {unit}."
        )
    # A float holds a date only to a few tenths of a microsecond.
    return [round(each, 6) for each in times_s] if first.is_dated else times_s


def _doubt(
    rows: Sequence[NumberedRow], assumed: TimeUnit, span_s: float
) -> tuple[str, TimeUnit] | None:
    """Why the assumed unit may be wrong, and the unit that may be right."""
    for unit, per_second in _PER_SECOND.items():
        if _RECENT_S[0] <= rows[0].row.timestamp / per_second <= _RECENT_S[1]:
            evidence = f"they look like Unix time in {_NAMES[unit]}"
            return None if unit == assumed else (evidence, unit)
    rps = (len(rows) - 1) / span_s
    if assumed == "s":
        # The first release read Bailian's rows as milliseconds, so its users converted them.
        is_bailian = any(each.row.parent_chat_id is not None for each in rows)
        is_slow = is_bailian and rps < _SUSPECT_RPS / 1e3
        return (f"that comes to one request in {1 / rps:,.0f} s", "ms") if is_slow else None
    if rps > _SUSPECT_RPS:
        return f"that comes to {rps:,.0f} requests/s", "s"
    if any(each.row.timestamp % 1 for each in rows):
        return "they have fractions", "s"
    return None
