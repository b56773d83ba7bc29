import asyncio

import pytest

from tests.support.simulated import in_virtual_time
from worker.engines.paged.adapter_slots import AdapterSlots
from worker.engines.paged.runner import AdapterMemory


class Rig:
    def __init__(self, slots):
        self.slots = AdapterSlots(AdapterMemory(slots, self._load))
        self.contents, self.loads, self.broken = {}, [], set()

    async def use(self, name, seconds=0):
        order_id = id(asyncio.current_task())
        try:
            slot = await self.slots.hold(order_id, name)
            assert self.contents[slot] == name
            await asyncio.sleep(seconds)
            assert self.contents[slot] == name
        finally:
            self.slots.release(order_id)

    async def _load(self, name, slot):
        self.loads.append(name)
        await asyncio.sleep(0.1)
        if name in self.broken:
            raise OSError("the disk is gone")
        self.contents[slot] = name


@in_virtual_time
async def test_the_adapter_used_longest_ago_makes_way():
    rig = Rig(2)
    await asyncio.gather(rig.use("a"), rig.use("a"), rig.use("b"))
    for name in "acab":
        await rig.use(name)
    assert (rig.loads, rig.slots.loaded) == (list("abcb"), ["a", "b"])


@in_virtual_time
async def test_busy_adapters_do_not_starve_a_rare_one():
    rig, tasks = Rig(2), []
    for turn in range(40):
        tasks += [asyncio.create_task(rig.use(name, 1)) for name in "ab"]
        if turn == 5:
            rare = asyncio.create_task(rig.use("c"))
        await asyncio.sleep(0.1)
    assert rare.done()
    await asyncio.gather(rare, *tasks)


@in_virtual_time
async def test_all_of_an_adapters_orders_go_in_at_its_turn():
    rig, tasks = Rig(1), []
    for turn in range(200):
        tasks.append(asyncio.create_task(rig.use("abc"[turn % 3], 1)))
        await asyncio.sleep(0.05)
    # The turn under way and one for each adapter, of a load and a second each.
    _, waiting = await asyncio.wait(tasks, timeout=4 * 1.1)
    assert not waiting
    await asyncio.gather(*tasks)


@in_virtual_time
async def test_a_cancelled_wait_or_a_failed_load_costs_no_slot():
    rig = Rig(1)
    waiting = [asyncio.create_task(rig.use(name, 1)) for name in "ab"]
    await asyncio.sleep(0.05)
    for task in waiting:
        task.cancel()
    rig.broken.add("c")
    with pytest.raises(OSError, match="disk"):
        await rig.use("c")
    assert rig.slots.loaded == []
    rig.broken.clear()
    await rig.use("c")
    assert rig.loads == list("acc")
