"""Bounds the bytes that requests make a router hold, and refuses a request that does not fit."""

import threading
from collections import Counter

from protocol.errors import RequestError
from router.generation.errors import client_gone

# Larger requests leave the last quarter of a budget to these. A prompt of 128,000 tokens is one.
SMALL_BYTES = 2 << 20


class Budget:
    """Any thread may use it."""

    def __init__(self, contents: str, capacity_bytes: int, *, is_shared: bool = False) -> None:
        """It `is_shared` if there are several tenants. Clients see `contents` in an error."""
        self.used_bytes = 0
        self._contents = contents
        self._capacity_bytes = capacity_bytes
        # While no more than this is in use, every check would pass.
        self._unchecked_bytes = capacity_bytes // 4
        self.is_shared = is_shared
        self._tenant_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()

    def check(self, claim: "Claim", size_bytes: int) -> None:
        """Raises RequestError if the claim could not have that size now."""
        limit_bytes = self._capacity_bytes
        if size_bytes > SMALL_BYTES:
            limit_bytes -= limit_bytes // 4
        if size_bytes > limit_bytes:
            raise RequestError(
                f"the request needs {size_bytes >> 20} MiB of the router's memory for "
                f"{self._contents}, and one request may have {limit_bytes >> 20} MiB",
                status=413,
                code="request_too_large",
            )
        others_bytes = self.used_bytes - claim.size_bytes
        # A tenant stops once it has more than is free, so that there is always room for another.
        tenants_bytes = self._tenant_bytes[claim.tenant] - claim.size_bytes
        has_its_share = self.is_shared and tenants_bytes > limit_bytes - others_bytes
        if has_its_share or others_bytes + size_bytes > limit_bytes:
            raise RequestError(
                f"the router is overloaded: its memory for {self._contents} has no room for "
                f"{size_bytes:,} more bytes; try again",
                status=429,
                code="overloaded",
            )

    def resize(self, claim: "Claim", size_bytes: int) -> None:
        with self._lock:
            more_bytes = size_bytes - claim.size_bytes
            if more_bytes > 0:
                if claim.is_released:
                    raise client_gone()
                if self.used_bytes + more_bytes > self._unchecked_bytes:
                    self.check(claim, size_bytes)
            self.used_bytes += more_bytes
            self._tenant_bytes[claim.tenant] += more_bytes
            claim.size_bytes = size_bytes


class Claim:
    """One request's part of a budget. It starts empty, and is given back when its `with` ends."""

    __slots__ = ("_budget", "is_released", "size_bytes", "tenant")

    def __init__(self, budget: Budget, tenant: str) -> None:
        self.tenant = tenant
        self.size_bytes = 0
        self.is_released = False
        self._budget = budget

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        # A thread that still works for the request can take nothing from here on.
        self.is_released = True
        self._budget.resize(self, 0)

    def resize(self, size_bytes: int) -> None:
        """Raises RequestError, and keeps the size that it had, if there is no room."""
        self._budget.resize(self, size_bytes)

    def grow(self, more_bytes: int) -> None:
        self._budget.resize(self, self.size_bytes + more_bytes)
