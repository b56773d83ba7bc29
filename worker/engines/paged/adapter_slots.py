"""Which adapter is in which of the runner's slots, and whose turn it is for one."""

import asyncio
from dataclasses import dataclass, field

from worker.engines.paged.runner import AdapterMemory


@dataclass(slots=True)
class _Slot:
    number: int
    loading: asyncio.Future[None]
    order_ids: set[int] = field(default_factory=set)
    # Another adapter waits for it, so it takes no more orders.
    is_closing: bool = False

    @property
    def has_failed(self) -> bool:
        return self.loading.done() and self.loading.exception() is not None


class AdapterSlots:
    """The adapter that was used longest ago makes way. Busy ones cannot starve a rare one."""

    def __init__(self, memory: AdapterMemory | None) -> None:
        self._memory = memory
        # Least recently asked for first.
        self._slots: dict[str, _Slot] = {}
        self._held: dict[int, _Slot] = {}
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @property
    def loaded(self) -> list[str]:
        return [name for name, slot in self._slots.items() if not slot.is_closing]

    async def hold(self, order_id: int, name: str) -> int:
        """The adapter's slot, once it is loaded. Call `release` however this ends."""
        slot = self._slots.get(name)
        if slot is None or slot.is_closing:
            async with self._turn:
                slot = self._slots.get(name) or await self._make_slot(name)
        self._slots.pop(name, None)
        self._slots[name] = self._held[order_id] = slot
        slot.order_ids.add(order_id)
        if slot.has_failed:
            slot.loading = self._load(name, slot.number)
        await asyncio.shield(slot.loading)
        return slot.number

    def release(self, order_id: int) -> None:
        if (slot := self._held.pop(order_id, None)) is not None:
            slot.order_ids.remove(order_id)
            self._released.set()

    async def _make_slot(self, name: str) -> _Slot:
        assert self._memory is not None
        number = len(self._slots)
        if number == self._memory.slots:
            number = self._slots.pop(await self._idle_adapter()).number
        return _Slot(number, self._load(name, number))

    async def _idle_adapter(self) -> str:
        closing = min(self._slots.values(), key=lambda slot: len(slot.order_ids))
        closing.is_closing = True
        try:
            while True:
                for name, slot in self._slots.items():
                    if slot.order_ids:
                        continue
                    if slot.loading.done():
                        return name
                    slot.loading.add_done_callback(lambda _: self._released.set())
                self._released.clear()
                await self._released.wait()
        finally:
            closing.is_closing = False

    def _load(self, name: str, number: int) -> asyncio.Future[None]:
        assert self._memory is not None
        return asyncio.ensure_future(self._memory.load(name, number))
