"""A tenant's token bucket, of which every router keeps a copy. It does no I/O."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

# By the end of this many exchanges, the other routers have heard of what was spent before them.
_EXCHANGES_UNTIL_HEARD = 3


class Spending(NamedTuple):
    """What one router tells the others about its copy of a bucket."""

    # By this router alone, since it started.
    spent_tokens: float
    balance_tokens: float


class Bucket:
    """Holds a minute's worth of tokens, and may go into debt.

    Each copy refills at the whole rate and is charged for what every router spends, so the limit
    holds however unevenly the load is spread. News of the other routers comes late. Until it has
    come, a router assumes that each of them spends as much as it does. That keeps a burst on all
    routers within the limit, and leaves each an equal share while they cannot hear each other.
    """

    def __init__(self, tokens_per_minute: int, clock: Callable[[], float]) -> None:
        self.tokens_per_minute = tokens_per_minute
        self._clock = clock
        self._balance_tokens = float(tokens_per_minute)
        self._balanced_at_s = clock()
        self._spent_tokens = 0.0
        # What each other router had spent when it was last heard.
        self._others: dict[str, float] = {}
        # What was charged on the others' behalf in each of the latest intervals between exchanges.
        self._assumed_tokens = deque([0.0] * _EXCHANGES_UNTIL_HEARD)

    def spend(self, tokens: float) -> None:
        """A negative number is a refund."""
        self._spent_tokens += tokens
        assumed_tokens = tokens * len(self._others)
        self._assumed_tokens[-1] += assumed_tokens
        self._add(-tokens - assumed_tokens)

    def wait_s(self, tokens: int) -> float:
        """How long until that many tokens can be spent. More than the bucket holds can be spent
        when it is full."""
        self._add(0)
        lacking = min(tokens, self.tokens_per_minute) - self._balance_tokens
        if lacking <= 0:
            return 0
        # What was only assumed comes back within a second.
        return max(60 * (lacking - sum(self._assumed_tokens)) / self.tokens_per_minute, 1e-3)

    def resize(self, tokens_per_minute: int) -> None:
        """What has been used of the old limit counts against the new one, but makes no new debt."""
        self._add(0)
        changed_tokens = self._balance_tokens + tokens_per_minute - self.tokens_per_minute
        self._balance_tokens = max(changed_tokens, min(self._balance_tokens, 0))
        self.tokens_per_minute = tokens_per_minute

    def spending(self) -> Spending:
        self._add(0)
        return Spending(self._spent_tokens, self._balance_tokens + sum(self._assumed_tokens))

    def exchange(self, others: Mapping[str, Spending]) -> None:
        """Takes the latest news of the other routers, by their ids."""
        heard = [
            (each, self._others[name]) for name, each in others.items() if name in self._others
        ]
        news_tokens = sum(each.spent_tokens - before_tokens for each, before_tokens in heard)
        self._add(self._assumed_tokens.popleft() - news_tokens)
        self._assumed_tokens.append(0)
        # A router that has just started takes over the balance, so a restart refills nothing.
        for name in others.keys() - self._others.keys():
            self._add(min(0, others[name].balance_tokens - self.spending().balance_tokens))
        self._others = {name: each.spent_tokens for name, each in others.items()}

    def _add(self, tokens: float) -> None:
        now_s, most = self._clock(), self.tokens_per_minute
        earned = (now_s - self._balanced_at_s) * most / 60
        self._balance_tokens = min(most, self._balance_tokens + earned + tokens)
        self._balanced_at_s = now_s
