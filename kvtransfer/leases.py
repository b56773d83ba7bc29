"""Leases, which keep KV blocks from being reused until another worker has read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Lease:
    blocks: Sequence[int]
    deadline_s: float
    on_end: Callable[[], None]


class LeaseTable:
    """Every lease ends exactly once, by `release` or `expire`, which then calls its `on_end`."""

    def __init__(self, clock: Callable[[], float], duration_s: float) -> None:
        self._clock = clock
        self._duration_s = duration_s
        # All last equally long, so this is in order of deadline.
        self._leases: dict[int, Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def grant(self, order_id: int, blocks: Sequence[int], on_end: Callable[[], None]) -> None:
        self.release(order_id)
        self._leases[order_id] = Lease(blocks, self._clock() + self._duration_s, on_end)

    def get(self, order_id: int) -> Lease | None:
        return self._leases.get(order_id)

    def renew(self, order_id: int) -> bool:
        """False if the lease has ended."""
        if (lease := self._leases.pop(order_id, None)) is not None:
            lease.deadline_s = self._clock() + self._duration_s
            self._leases[order_id] = lease
        return lease is not None

    def release(self, order_id: int) -> bool:
        """True if the lease held until now, and so nothing has touched its blocks."""
        lease = self._leases.pop(order_id, None)
        if lease is not None:
            lease.on_end()
        return lease is not None

    def expire(self) -> float:
        """Ends the leases that have expired, and returns the time until the next can expire."""
        while self._leases:
            order_id, lease = next(iter(self._leases.items()))
            if (left_s := lease.deadline_s - self._clock()) > 0:
                return left_s
            self.release(order_id)
        return self._duration_s
