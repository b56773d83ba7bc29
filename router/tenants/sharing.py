"""Lets the routers tell each other what tenants have spent, so that a limit is the cluster's."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from protocol.registry import Registry
from router.tenants.bucket import Spending
from router.tenants.tenant import Tenant

EXCHANGE_INTERVAL_S = 0.25


class RouterSpending(msgspec.Struct):
    router_id: str
    tenants: dict[str, Spending]


class SharedLimits:
    def __init__(self, router_id: str, tenants: Sequence[Tenant], registry: Registry) -> None:
        """`tenants` is the directory's own list, which grows as tenants are added."""
        self._router_id = router_id
        self._tenants = tenants
        self._registry = registry

    async def keep_exchanging(self) -> None:
        """Runs until it is cancelled. The router's entry then lapses, once all have read it."""
        while True:
            await self.exchange()
            await asyncio.sleep(EXCHANGE_INTERVAL_S)

    async def exchange(self) -> None:
        buckets = {each.name: bucket for each in self._tenants if (bucket := each.bucket())}
        if not buckets:
            return
        own = RouterSpending(self._router_id, {n: each.spending() for n, each in buckets.items()})
        with suppress(ConnectionError):
            others = await asyncio.to_thread(self._post_and_read, own)
            for name, bucket in buckets.items():
                bucket.exchange({o.router_id: o.tenants[name] for o in others if name in o.tenants})

    def _post_and_read(self, own: RouterSpending) -> list[RouterSpending]:
        self._registry.post("spending", self._router_id, msgspec.json.encode(own))
        entries = self._registry.entries("spending")
        routers = [msgspec.json.decode(each, type=RouterSpending) for each in entries]
        return [each for each in routers if each.router_id != self._router_id]
