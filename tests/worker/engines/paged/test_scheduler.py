"""The scheduler over the simulated model, whose tokens go wrong if any block does."""

import random
from collections import defaultdict

import pytest

from protocol.transfer_pb2 import Ticket
from tests.support.workers import make_order, random_prompt
from worker.engines.paged.runner import Drawn
from worker.engines.paged.scheduler import Scheduler
from worker.engines.sim.model import SimModel
from worker.settings import Batching

BLOCK = 4


class Rig:
    def __init__(self, blocks=64, step_tokens=8, max_sequences=4):
        self.model = SimModel(blocks, BLOCK, range(100, 400))
        self.batching = Batching(step_tokens, max_sequences)
        self.scheduler = Scheduler(blocks, BLOCK, self.batching, lambda: 0, self._offer)
        self.tokens, self.starts, self.endings = defaultdict(list), {}, {}
        self.leases = {}

    def add(self, order, ticket=None):
        self.scheduler.add(order, ticket)
        return order.order_id

    def step(self, meanwhile=lambda: None):
        if (plan := self.scheduler.plan()) is None:
            return None
        sizes = [len(chunk.tokens) for chunk in plan.chunks]
        assert sum(sizes) <= self.batching.step_tokens
        assert len(sizes) <= self.batching.max_sequences
        meanwhile()
        report = self.scheduler.apply(Drawn(self.model.run(plan.chunks)))
        self.starts |= {start.order_id: start for start in report.starts}
        self.endings |= {ending.order_id: ending for ending in report.endings}
        for order_id, token, _ in report.tokens:
            self.tokens[order_id].append(token)
        return sizes

    def drain(self):
        while self.step():
            pass

    def ticket(self, order_id):
        return Ticket.FromString(self.endings[order_id].ticket)

    def copy(self, fetch, holder):
        for theirs, ours in zip(fetch.ticket.blocks[fetch.skip_blocks :], fetch.into, strict=True):
            self.model.memory.write(ours, holder.model.memory.read(theirs))

    def _offer(self, order_id, tokens, blocks):
        self.leases[order_id] = blocks
        return Ticket(tokens=tokens, blocks=blocks).SerializeToString()


def alone(prompt, **sampling):
    rig = Rig(blocks=256, step_tokens=1024)
    order_id = rig.add(make_order(prompt, **sampling))
    rig.drain()
    return rig.tokens[order_id]


def prefilled(prompt):
    holder = Rig()
    order_id = holder.add(make_order(prompt, prefill_only=True))
    holder.drain()
    return holder, holder.tokens[order_id], holder.ticket(order_id)


def test_a_long_prompt_is_chunked_around_running_streams():
    rig = Rig()
    rig.add(make_order(random_prompt(3)))
    rig.step()
    rig.add(make_order(random_prompt(17)))
    assert rig.scheduler.load().queued_tokens == 17
    assert [rig.step() for _ in range(4)] == [[1, 7], [1, 7], [1, 3], [1, 1]]


def test_a_wholly_cached_prompt_computes_its_last_block_again():
    rig, prompt = Rig(), random_prompt(3 * BLOCK)
    rig.add(make_order(prompt))
    rig.drain()
    again = rig.add(make_order(prompt))
    assert rig.step() == [BLOCK]
    assert rig.starts[again].cached_tokens == 2 * BLOCK


def test_the_youngest_is_preempted_when_blocks_run_out_and_loses_nothing():
    rig = Rig(blocks=8)
    prompts = [random_prompt(6, seed) for seed in range(2)]
    orders = [rig.add(make_order(prompt, max_tokens=20)) for prompt in prompts]
    rig.drain()
    assert rig.scheduler.load().preemptions == 1
    assert list(rig.endings) == orders
    assert [rig.tokens[each] for each in orders] == [alone(p, max_tokens=20) for p in prompts]


def test_a_fetch_skips_cached_blocks_and_needs_no_step():
    prompt = random_prompt(3 * BLOCK + 1)
    holder, first, ticket = prefilled(prompt)
    rig = Rig()
    rig.add(make_order(prompt[: BLOCK + 1], max_tokens=1))
    rig.drain()
    order_id = rig.add(make_order(prompt, first), ticket)
    (fetch,) = rig.scheduler.take_kv_loads()
    assert (fetch.skip_blocks, len(fetch.into)) == (1, 3)
    assert rig.step() is None
    rig.copy(fetch, holder)
    rig.scheduler.inbound.fetched(fetch, "nixl", 0, 0)
    assert rig.step() == [1]
    rig.drain()
    assert first + rig.tokens[order_id] == alone(prompt)
    assert rig.starts[order_id].transferred_tokens == 2 * BLOCK + 1


@pytest.mark.parametrize("outcome", ["cancelled", "failed"])
def test_blocks_under_a_copy_are_not_reused(outcome):
    prompt = random_prompt(2 * BLOCK + 1)
    _, first, ticket = prefilled(prompt)
    rig = Rig()
    order_id = rig.add(make_order(prompt, first), ticket)
    (fetch,) = rig.scheduler.take_kv_loads()
    if outcome == "cancelled":
        rig.scheduler.cancel(order_id)
    rig.scheduler.fetch_failed(fetch)
    rig.drain()
    pool = rig.scheduler.pool
    assert pool.used_blocks == len(fetch.into)
    assert not set(pool.allocate(pool.free_blocks)) & set(fetch.into)


def test_blocks_under_a_running_step_are_not_reused():
    rig = Rig()
    order_id = rig.add(make_order(random_prompt(BLOCK)))

    def cancel():
        rig.scheduler.cancel(order_id)
        assert rig.scheduler.pool.used_blocks == 1

    rig.step(cancel)
    assert (rig.scheduler.pool.used_blocks, rig.tokens) == (0, {})


@pytest.mark.parametrize(("adapter_slot", "cached_blocks"), [(-1, 1), (0, 0)])
def test_a_cancelled_step_is_cached_unless_its_adapter_may_have_gone(adapter_slot, cached_blocks):
    rig, order = Rig(), make_order(random_prompt(BLOCK))
    rig.scheduler.add(order, None).adapter_slot = adapter_slot
    rig.step(lambda: rig.scheduler.cancel(order.order_id))
    assert (rig.scheduler.pool.cached_blocks, rig.scheduler.pool.used_blocks) == (cached_blocks, 0)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_hand_offs_faults_and_pressure_gives_the_same_tokens(seed):
    rng = random.Random(seed)
    holder, reader = Rig(blocks=rng.randint(14, 30)), Rig(blocks=rng.randint(14, 30))
    stems = [random_prompt(24, stem) for stem in range(3)]
    prompts, readers, fetches, cancelled = {}, {}, [], set()

    def release(order_id):
        holder.scheduler.pool.release(holder.leases.pop(order_id, []))

    def arrive():
        if len(prompts) < 25:
            prompt = rng.choice(stems)[: rng.randint(1, 24)] + random_prompt(
                rng.randint(0, 9), seed
            )
            prompts[holder.add(make_order(prompt, prefill_only=True, max_tokens=20))] = prompt

    def pass_on():
        for order_id in holder.endings.keys() - readers.keys():
            order = make_order(prompts[order_id], holder.tokens[order_id], max_tokens=20)
            ticket = holder.ticket(order_id)
            ticket.lease.order_id = order_id
            readers[order_id] = reader.add(order, ticket)

    def end_fetch():
        fetches.extend(reader.scheduler.take_kv_loads())
        if fetches:
            fetch = fetches.pop(rng.randrange(len(fetches)))
            reader.copy(fetch, holder)
            if rng.random() < 0.8 and fetch.ticket.lease.order_id in holder.leases:
                reader.scheduler.inbound.fetched(fetch, "nixl", 0, 0)
            else:
                reader.scheduler.fetch_failed(fetch)
            reader.scheduler.pool.release(fetch.into)

    def lapse():
        if holder.leases:
            release(next(iter(holder.leases)))

    def cancel():
        if readers and rng.random() < 0.05:
            cancelled.add(order_id := rng.choice(sorted(readers)))
            reader.scheduler.cancel(readers[order_id])

    def anything():
        rng.choice([arrive, pass_on, end_fetch, end_fetch, cancel])()

    for _ in range(1500):
        rng.choice([holder, reader, reader]).step(anything)
        (lapse if rng.random() < 0.1 else anything)()
    assert len(readers) == 25
    for order_id in readers.keys() - cancelled:
        tokens = holder.tokens[order_id] + reader.tokens[readers[order_id]]
        assert tokens == alone(prompts[order_id], max_tokens=20)
    for rig in (holder, reader):
        load = rig.scheduler.load()
        assert not any((load.active_requests, load.queued_tokens, load.wanted_blocks))
        assert load.used_blocks == 0


def test_background_prompts_take_small_steps_only_beside_other_requests():
    rig, now_s = Rig(blocks=4096, step_tokens=2048), 0
    rig.scheduler = Scheduler(4096, BLOCK, rig.batching, lambda: now_s, None)
    background = make_order(random_prompt(10_000))
    background.priority = -10_000
    rig.add(background)
    assert rig.step() == [2048]
    rig.add(make_order(random_prompt(600), max_tokens=1))
    assert [rig.step(), rig.step()] == [[600], [512]]
    now_s = 61
    assert rig.step() == [2048]
