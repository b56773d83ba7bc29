"""The figures of one run."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np

from cluster.tools.traffic.request import Outcome

# Goodput is the highest rate at which this share of requests meets the objectives.
GOODPUT_ATTAINMENT = 0.9
# Requests that were all sent within this have no rate of their own.
_BURST_S = 0.01


class Spread(msgspec.Struct):
    """Each is null if no request gave a value."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None

    @classmethod
    def of_ms(cls, seconds: Sequence[float]) -> "Spread":
        if not seconds:
            return cls()
        values = (np.mean(seconds), *np.percentile(seconds, (50, 90, 99)))
        return cls(*(round(float(value) * 1e3, 3) for value in values))


class Summary(msgspec.Struct):
    completed: int
    rejected: int
    failed: int
    # From the first request sent to the last reply.
    duration_s: float
    offered_rps: float
    # Requests that met every objective.
    slo_attainment: float
    goodput_rps: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    hit_rate: float
    # Null if the server does not say.
    split_rate: float | None
    ttft_ms: Spread
    tpot_ms: Spread
    # Why requests were not completed, each with its count.
    errors: dict[str, int]


def summarise(
    outcomes: Sequence[Outcome], tpot_objective_ms: float | None, offered_rps: float | None = None
) -> Summary:
    """With `offered_rps` the outcomes are a sample of a steady flow, and rates follow from it."""
    done = [each for each in outcomes if each.status == "completed"]
    began_s = min(each.sent_s for each in outcomes)
    duration_s = max(max(each.ended_s for each in outcomes) - began_s, 1e-9)
    span_s = len(outcomes) / offered_rps if offered_rps else duration_s
    # The wait for the last replies is no part of the rate at which requests came.
    sending_s = max(each.sent_s for each in outcomes) - began_s
    if offered_rps is None:
        offered_rps = (
            (len(outcomes) - 1) / sending_s if sending_s > _BURST_S else len(outcomes) / span_s
        )
    good = sum(_meets_objectives(each, tpot_objective_ms) for each in done)
    prompt_tokens = sum(each.prompt_tokens for each in done)
    output_tokens = sum(each.output_tokens for each in done)
    splits = [each.was_split for each in done if each.was_split is not None]
    rejected = sum(each.status == "rejected" for each in outcomes)
    return Summary(
        completed=len(done),
        rejected=rejected,
        failed=len(outcomes) - len(done) - rejected,
        duration_s=round(duration_s, 3),
        offered_rps=_round(offered_rps),
        slo_attainment=round(good / len(outcomes), 6),
        goodput_rps=_round(good / span_s),
        output_tokens_per_s=_round(output_tokens / span_s),
        total_tokens_per_s=_round((prompt_tokens + output_tokens) / span_s),
        hit_rate=round(sum(each.cached_tokens for each in done) / max(1, prompt_tokens), 6),
        split_rate=round(sum(splits) / len(splits), 6) if splits else None,
        ttft_ms=Spread.of_ms([each.ttft_s for each in done]),
        tpot_ms=Spread.of_ms([each.tpot_s for each in done if each.tpot_s is not None]),
        errors=dict(Counter(each.error for each in outcomes if each.error).most_common(5)),
    )


def _round(rate: float) -> float:
    return float(f"{rate:.6g}")


def _meets_objectives(outcome: Outcome, tpot_objective_ms: float | None) -> bool:
    if outcome.ttft_objective_s is not None and outcome.ttft_s > outcome.ttft_objective_s:
        return False
    return tpot_objective_ms is None or (outcome.tpot_s or 0) * 1e3 <= tpot_objective_ms
