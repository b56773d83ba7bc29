"""The prefixes that clients have asked to keep for a time, within a quota for each tenant."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from protocol.worker_pb2 import Retention


@dataclass(slots=True)
class _Account:
    share: float = 0
    # For each duration, when each key's retention began: oldest first, and a prefix from its end.
    began_s: dict[int, OrderedDict[int, float]] = field(default_factory=dict)
    # In how many of those each key is.
    keys: Counter[int] = field(default_factory=Counter)


class RetainedPrefixes:
    """Methods that end a retention return the keys that no tenant retains now, last block first."""

    def __init__(self, total_blocks: int) -> None:
        # How many tenants retain each key. Those of one cache group can share a block.
        self.keys: Counter[int] = Counter()
        self._total_blocks = total_blocks
        self._accounts: dict[str, _Account] = {}

    def add(self, tenant: str, keys: Sequence[int], terms: Retention, now_s: float) -> list[int]:
        """A tenant that goes over its quota loses what it asked for longest ago."""
        account = self._accounts.setdefault(tenant, _Account())
        account.share = terms.share
        quota_blocks = int(terms.share * self._total_blocks)
        for key in reversed(keys[:quota_blocks]):
            began_s = account.began_s.setdefault(terms.duration_s, OrderedDict())
            if began_s.pop(key, None) is None:
                self.keys[key] += key not in account.keys
                account.keys[key] += 1
            began_s[key] = now_s
        ended: list[int] = []
        while len(account.keys) > quota_blocks:
            oldest = min(account.began_s, key=lambda each: _first(account.began_s[each]))
            self._end_first(account, oldest, ended)
        return ended

    def within_quota(self, tenant: str, keys: Sequence[int], share: float) -> Sequence[int]:
        """As much of a prefix as the tenant can retain without losing another."""
        held = self._accounts.get(tenant, _Account()).keys
        spare_blocks = int(share * self._total_blocks) - len(held)
        for at, key in enumerate(keys):
            spare_blocks -= key not in held
            if spare_blocks < 0:
                return keys[:at]
        return keys

    def expire(self, now_s: float) -> list[int]:
        ended: list[int] = []
        for account in self._accounts.values():
            for duration_s, began_s in list(account.began_s.items()):
                while began_s and _first(began_s) + duration_s <= now_s:
                    self._end_first(account, duration_s, ended)
        self._accounts = {name: each for name, each in self._accounts.items() if each.keys}
        return ended

    def terms_of(self, key: int) -> tuple[str, Retention] | None:
        """A tenant that retains the key, and for how long it asked."""
        for tenant, account in self._accounts.items() if key in self.keys else ():
            if durations_s := [each for each, keys in account.began_s.items() if key in keys]:
                return tenant, Retention(duration_s=max(durations_s), share=account.share)
        return None

    def _end_first(self, account: _Account, duration_s: int, ended: list[int]) -> None:
        key, _ = account.began_s[duration_s].popitem(last=False)
        if not account.began_s[duration_s]:
            del account.began_s[duration_s]
        if _count_down(account.keys, key) and _count_down(self.keys, key):
            ended.append(key)


def _first(began_s: OrderedDict[int, float]) -> float:
    return next(iter(began_s.values()))


def _count_down(counts: Counter[int], key: int) -> bool:
    """True if that was the last."""
    if left := counts.pop(key) - 1:
        counts[key] = left
    return not left
