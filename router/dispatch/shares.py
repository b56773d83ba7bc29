"""How much of the cluster each tenant, and each priority, has in use through this router."""

from collections import Counter
from typing import Any

from router.dispatch.request_state import Job

# A light user has less than one part in this many of what a heavy one has.
_LIGHT_USE = 2
# A heavy user has more than one part in this many of all that is in use.
_HEAVY_USE = 4


class Shares:
    def __init__(self) -> None:
        self._jobs: set[Job] = set()
        self._tokens: Counter[str] = Counter()
        self._priorities: Counter[int] = Counter()

    def add(self, job: Job) -> None:
        if job not in self._jobs:
            self._jobs.add(job)
            self._tokens[job.template.tenant] += _size_tokens(job)
            self._priorities[job.template.priority] += 1

    def discard(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            _subtract(self._tokens, job.template.tenant, _size_tokens(job))
            _subtract(self._priorities, job.template.priority, 1)

    def tokens(self, tenant: str) -> int:
        return self._tokens[tenant]

    def is_heavy(self, tenant: str) -> bool:
        return _HEAVY_USE * self._tokens[tenant] > self._tokens.total()

    def goes_first(self, job: Job) -> bool:
        """Whether the queue is mostly of requests that this one will be let past."""
        order = job.template
        if not self._jobs:
            return False
        if self._tokens.keys() == {order.tenant} and self._priorities.keys() == {order.priority}:
            return False
        behind = sum(n for priority, n in self._priorities.items() if priority < order.priority)
        if behind or order.priority < min(self._priorities):
            return 2 * behind > len(self._jobs)
        # What the tenant behind a typical token has in use. Among many equals, none goes first.
        typical_tokens = sum(each * each for each in self._tokens.values()) / self._tokens.total()
        return _LIGHT_USE * (self._tokens[order.tenant] + _size_tokens(job)) < typical_tokens


def _subtract(counts: Counter[Any], key: object, amount: int) -> None:
    if left := counts.pop(key) - amount:
        counts[key] = left


def _size_tokens(job: Job) -> int:
    # A stream takes a slot and a share of each step, however short its prompt.
    return job.template.prompt_tokens + 256
