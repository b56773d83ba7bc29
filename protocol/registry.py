"""Service discovery and shared state for replicas and the autoscaler, off the request path."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Literal, Protocol

from protocol.logs import log

POST_INTERVAL_S = 1

# Lists with an entry for each live replica.
Roster = Literal["workers", "model-workers", "routers", "spending", "applied"]
Notice = Literal[
    "rules", "scaling", "roles", "shutdown", "settings", "adapters", "versions", "built", "refusal"
]


class Registry(Protocol):
    """Every call blocks, and raises ConnectionError if the registry is out of reach."""

    def post(self, roster: Roster, name: str, entry: bytes) -> None:
        """Stores an entry that expires unless it is posted again regularly."""

    def withdraw(self, roster: Roster, name: str) -> None: ...

    def entries(self, roster: Roster) -> list[bytes]: ...

    def pin(self, notice: Notice, text: bytes) -> None:
        """Stores an entry that stays until it is replaced."""

    def notice(self, notice: Notice) -> bytes | None: ...


def worker_entry(model_key: str, address: str) -> tuple[Roster, bytes]:
    """Routers of the first release use every worker on `workers`, so only the main model's workers
    are listed there."""
    if model_key:
        return "model-workers", f"{model_key} {address}".encode()
    return "workers", address.encode()


def worker_addresses(registry: Registry, model_keys: Collection[str]) -> dict[str, list[str]]:
    """The addresses of each of these models' workers."""
    addresses: dict[str, list[str]] = {key: [] for key in model_keys}
    if "" in addresses:
        addresses[""] = [entry.decode() for entry in registry.entries("workers")]
    if any(addresses):
        for entry in registry.entries("model-workers"):
            key, _, address = entry.decode().partition(" ")
            addresses.get(key, []).append(address)
    return addresses


async def keep_registered(
    registry: Registry, roster: Roster, name: str, entry: Callable[[], bytes]
) -> None:
    """Renews the registration until this task is cancelled."""
    try:
        while True:
            try:
                await asyncio.to_thread(registry.post, roster, name, entry())
            except ConnectionError as error:
                log.debug("%s", error)
            await asyncio.sleep(POST_INTERVAL_S)
    finally:
        with suppress(ConnectionError):
            await asyncio.to_thread(registry.withdraw, roster, name)
