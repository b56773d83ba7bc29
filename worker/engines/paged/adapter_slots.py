"""Which adapter is in which of the runner's slots, and whose turn it is for one."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from worker.engines.adapter_files import AdapterFiles
from worker.engines.paged.runner import AdapterMemory


@runtime_checkable
class AdapterRunner(Protocol):
    """A `Runner` that can be given adapters while it runs."""

    async def add_adapter(self, files: AdapterFiles) -> AdapterMemory:
        """Returns its slots, which keep what they held. Raises SetupError."""


@dataclass(slots=True)
class _Slot:
    number: int
    loading: asyncio.Future[None]
    order_ids: set[int] = field(default_factory=set)

    @property
    def has_failed(self) -> bool:
        return self.loading.done() and (self.loading.cancelled() or bool(self.loading.exception()))


class AdapterSlots:
    """Adapters wait in turn, each with all its orders. Busy ones cannot starve a rare one."""

    def __init__(self, memory: AdapterMemory | None) -> None:
        # It may be replaced by one that has more slots.
        self.memory = memory
        # Least recently asked for first.
        self._slots: dict[str, _Slot] = {}
        self._waiting: dict[str, dict[int, asyncio.Future[_Slot]]] = {}
        self._name_of: dict[int, str] = {}
        # It takes no more orders, so that its slot will come free.
        self._closing: str | None = None

    @property
    def loaded(self) -> list[str]:
        """The adapters that a new order can use at once, or as soon as a running load ends."""
        slots = self._slots.items()
        return [name for name, slot in slots if name != self._closing and not slot.has_failed]

    async def hold(self, order_id: int, name: str) -> int:
        """The adapter's slot, once it is loaded. Call `release` however this ends."""
        self._name_of[order_id] = name
        turn = self._waiting.setdefault(name, {})[order_id] = asyncio.Future()
        self._settle()
        slot = await asyncio.shield(turn)
        await asyncio.shield(slot.loading)
        return slot.number

    def release(self, order_id: int) -> None:
        if (name := self._name_of.pop(order_id, None)) is None:
            return
        if self._waiting.get(name, {}).pop(order_id, None) is None:
            self._slots[name].order_ids.remove(order_id)
        elif not self._waiting[name]:
            del self._waiting[name]
        self._settle()

    def _settle(self) -> None:
        is_short = False
        for name in list(self._waiting):
            if name not in self._slots and (is_short or not self._make_slot(name)):
                is_short = True
            elif name != self._closing or not is_short:
                self._let_in(name)
        if not is_short:
            self._closing = None
        elif self._closing not in self._slots:
            self._closing = min(self._slots, key=lambda name: len(self._slots[name].order_ids))

    def _let_in(self, name: str) -> None:
        slot = self._slots[name] = self._slots.pop(name)
        if slot.has_failed:
            slot.loading = self._load(name, slot.number)
        for order_id, turn in self._waiting.pop(name).items():
            slot.order_ids.add(order_id)
            turn.set_result(slot)

    def _make_slot(self, name: str) -> bool:
        assert self.memory is not None
        number, slots = len(self._slots), self._slots
        if number == self.memory.slots:
            idle = [n for n, slot in slots.items() if slot.loading.done() and not slot.order_ids]
            if not idle:
                return False
            number = slots.pop(max(idle, key=lambda each: slots[each].has_failed)).number
            self._closing = None
        slots[name] = _Slot(number, self._load(name, number))
        return True

    def _load(self, name: str, number: int) -> asyncio.Future[None]:
        assert self.memory is not None
        loading = asyncio.ensure_future(self.memory.load(name, number))
        loading.add_done_callback(lambda _: self._settle())
        return loading
