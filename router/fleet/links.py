"""How fast KV moves between workers, and which pairs have had a transfer fail."""

from collections.abc import Callable
from dataclasses import dataclass

from router.fleet.worker_view import WorkerView

# The calls before and after a copy.
_OVERHEAD_S = 0.003
_COPY_LATENCY_S = 0.001
# Optimistic, so that a link that has not been measured gets tried.
_ASSUMED_BYTES_PER_S = 20e9
# The weight of what is assumed, against the tokens that have been seen to move.
_ASSUMED_TOKENS = 256
# Measurements fade, so a link that was slow is tried again in a few minutes.
_HALF_LIFE_S = 20
_FORGOTTEN_AFTER_S = 30 * _HALF_LIFE_S
_KEPT_AT_EACH_COPY = 0.8
_FIRST_BAN_S = 5.0
_LONGEST_BAN_S = 120


@dataclass(slots=True)
class _Rate:
    tokens: float = 0
    seconds: float = 0
    at_s: float = 0

    def add(self, tokens: int, seconds: float, now_s: float) -> None:
        kept = _KEPT_AT_EACH_COPY * self._freshness(now_s)
        self.tokens, self.seconds = self.tokens * kept + tokens, self.seconds * kept + seconds
        self.at_s = now_s

    def token_s(self, assumed_s: float, now_s: float) -> float:
        fresh = self._freshness(now_s)
        seconds = self.seconds * fresh + _ASSUMED_TOKENS * assumed_s
        return seconds / (self.tokens * fresh + _ASSUMED_TOKENS)

    def _freshness(self, now_s: float) -> float:
        return float(0.5 ** ((now_s - self.at_s) / _HALF_LIFE_S))


@dataclass(slots=True)
class _Ban:
    length_s: float
    until_s: float
    was_probed: bool = False


class Links:
    """Bandwidth is kept per pair of nodes. An unmeasured pair takes its sender's average."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # By the sender's node and the reader's; None stands for any.
        self._rates: dict[tuple[str, str | None], _Rate] = {}
        self._bans: dict[tuple[str, str], _Ban] = {}

    def is_usable(self, holder: WorkerView, reader: WorkerView) -> bool:
        ban = self._bans.get((holder.id, reader.id))
        return ban is None or ban.until_s <= self._clock()

    def transfer_s(self, holder: WorkerView, reader: WorkerView, tokens: int) -> float:
        now_s, layout = self._clock(), reader.hello.layout
        token_s = layout.block_bytes / layout.block_tokens / _ASSUMED_BYTES_PER_S
        for node in (None, reader.hello.node):
            if (rate := self._rates.get((holder.hello.node, node))) is not None:
                token_s = rate.token_s(token_s, now_s)
        return _OVERHEAD_S + tokens * token_s

    def note_use(self, holder: WorkerView, reader: WorkerView) -> None:
        """A link that has failed is probed by one request at a time."""
        if (ban := self._bans.get((holder.id, reader.id))) is not None:
            ban.until_s, ban.was_probed = self._clock() + ban.length_s, True

    def note_copy(self, holder: WorkerView, reader: WorkerView, tokens: int, copy_s: float) -> None:
        self._bans.pop((holder.id, reader.id), None)
        for node in (None, reader.hello.node):
            rate = self._rates.setdefault((holder.hello.node, node), _Rate())
            rate.add(tokens, max(0, copy_s - _COPY_LATENCY_S), self._clock())

    def note_failure(self, holder: WorkerView, reader: WorkerView) -> None:
        ban = self._bans.get((holder.id, reader.id))
        length_s = _FIRST_BAN_S
        if ban is not None:
            # The transfers that were under way together count as one failure.
            length_s = min(ban.length_s * (2 if ban.was_probed else 1), _LONGEST_BAN_S)
        self._bans[holder.id, reader.id] = _Ban(length_s, self._clock() + length_s)

    def forget_stale(self) -> None:
        """Drop old measurements and bans, since their workers and nodes may have gone."""
        oldest_s = self._clock() - _FORGOTTEN_AFTER_S
        self._rates = {pair: rate for pair, rate in self._rates.items() if rate.at_s > oldest_s}
        self._bans = {pair: ban for pair, ban in self._bans.items() if ban.until_s > oldest_s}
