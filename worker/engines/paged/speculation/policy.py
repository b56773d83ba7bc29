"""How many tokens to draft, from what drafts have gained and cost lately. It does no I/O."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

# How much of each running mean a step keeps.
_MEMORY = 0.9
# While drafting does not pay, trying it again may waste this share of the time.
_PROBE_SHARE = 0.01
# While it pays, one step in this many is plain, to have something to compare with.
_PLAIN_EVERY = 48
# No draft is free, whatever noise suggests.
_LEAST_DRAFT_COST = 0.02
_MOST_SURPRISE = 2
# How much of the time that drafts have saved may be staked on new streams, in plain steps.
_MOST_SAVED_STEPS = 1000


@dataclass(slots=True)
class _Costs:
    """For batches of about one size."""

    plain_s: float = 0
    # What one more draft for each stream adds, in plain steps.
    per_draft: float | None = None
    steps_since_plain: int = 0


class DraftPolicy:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        # Drafts that were reached, and those that held. It begins hopeful.
        self._tried, self._held = 2.0, 1.5
        # The share of streams that got a draft.
        self._coverage = 1.0
        self._probe_debt_s = 0.0
        # The time that drafts have saved, less what was spent on computing streams' contexts.
        self._saved_s = 0.0

    @property
    def takes_new_streams(self) -> bool:
        """A draft model's start on a stream costs time that a short reply never wins back."""
        return self._saved_s >= 0

    def depth(self, streams: int) -> int:
        """How many tokens to draft for each stream of the next step."""
        costs = self._costs[streams.bit_length()]
        if not costs.plain_s or costs.steps_since_plain >= _PLAIN_EVERY:
            return 0
        return self._best_depth(costs) or int(self._probe_debt_s <= 0)

    def record_plain(self, streams: int, seconds: float) -> None:
        costs = self._costs[streams.bit_length()]
        # Those between drafting steps are rare, so each counts for more.
        memory = 0.5 if costs.steps_since_plain else _MEMORY
        costs.plain_s = _blend(costs.plain_s or None, seconds, memory)
        costs.steps_since_plain = 0
        self._probe_debt_s = max(0, self._probe_debt_s - _PROBE_SHARE * seconds)
        self._saved_s += _PROBE_SHARE * seconds if self._saved_s < 0 else 0

    def record_drafts(
        self, streams: int, outcomes: Sequence[tuple[int, int]], seconds: float, is_typical: bool
    ) -> None:
        """`outcomes` has the tokens drafted and accepted, for each stream that got any."""
        costs = self._costs[streams.bit_length()]
        costs.steps_since_plain += 1
        held = sum(accepted for _, accepted in outcomes)
        saved_s = costs.plain_s * (1 + held / streams) - seconds
        if not self._best_depth(costs):
            self._probe_debt_s += max(0, -saved_s)
        if saved_s > 0 or not is_typical:
            self._saved_s = min(self._saved_s + saved_s, _MOST_SAVED_STEPS * costs.plain_s)
        if not outcomes:
            return
        # Nothing is learnt of the drafts after the first that failed.
        tried = sum(min(drafted, accepted + 1) for drafted, accepted in outcomes)
        self._tried, self._held = _MEMORY * self._tried + tried, _MEMORY * self._held + held
        if is_typical:
            self._coverage = _blend(self._coverage, len(outcomes) / streams, _MEMORY)
            depth = max(drafted for drafted, _ in outcomes)
            per_draft = max(_LEAST_DRAFT_COST, (seconds / costs.plain_s - 1) / depth)
            costs.per_draft = _blend(costs.per_draft, per_draft, _MEMORY)

    def _best_depth(self, costs: _Costs) -> int:
        acceptance = self._held / self._tried
        per_draft = costs.per_draft or _LEAST_DRAFT_COST

        def speed(depth: int) -> float:
            gained = self._coverage * sum(acceptance**n for n in range(1, depth + 1))
            return (1 + gained) / (1 + per_draft * depth)

        return max(range(self._most_tokens + 1), key=speed)


def _blend(mean: float | None, sample: float, memory: float) -> float:
    """One step that something else held up says little about the next."""
    if mean is None:
        return sample
    return memory * mean + (1 - memory) * min(sample, _MOST_SURPRISE * mean)
