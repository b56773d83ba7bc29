"""Pools that have lost their last worker, and may only be restarting."""

from collections.abc import Callable, Collection

from router.fleet.group import Group


class AbsentPools:
    """While a pool is remembered, replies that need its longer context are not cut short."""

    def __init__(
        self, configured: Collection[str], keep_s: float, clock: Callable[[], float]
    ) -> None:
        """With no `configured` pools, any pool may come back."""
        self._configured = configured
        self._keep_s = keep_s
        self._clock = clock
        # Each pool's last group, and when it is forgotten.
        self._last: dict[str, tuple[Group, float]] = {}

    def add(self, group: Group) -> None:
        pool = group.hello.pool
        if not self._configured or pool in self._configured:
            self._last[pool] = group, self._clock() + self._keep_s

    def discard(self, pool: str) -> None:
        self._last.pop(pool, None)

    def groups(self) -> list[Group]:
        return [group for group, until_s in self._last.values() if self._clock() < until_s]
