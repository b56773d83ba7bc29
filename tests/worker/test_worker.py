import asyncio
import math

import pytest

from decode.role import MAX_QUEUED_KV_CACHES
from prefill import role as prefill_role
from protocol import worker_pb2 as pb
from protocol.order_size import order_memory_bytes
from tests.support.waiting import eventually
from tests.support.workers import WorkerClient, make_order, random_prompt, worker_spec
from worker.engines.sim.runner import SimRunner
from worker.engines.sim.settings import SimSettings


@pytest.fixture
async def worker(connect, word_model):
    return await connect(worker_spec(word_model, "decode", sim=SimSettings(step_ms=2)))


@pytest.fixture
def hold_steps(monkeypatch):
    """Once this is called, no step ends until the event that it returns is set."""

    def hold():
        go, run = asyncio.Event(), SimRunner.run

        async def run_when_told(*arguments):
            await go.wait()
            return await run(*arguments)

        monkeypatch.setattr(SimRunner, "run", run_when_told)
        return go

    return hold


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (make_order([]), "empty"),
        (make_order([1, 512]), "vocabulary"),
        (make_order([1], stop_token_ids=[9999]), "vocabulary"),
        (make_order([1], max_tokens=0), "nothing to generate"),
        (make_order([1], max_tokens=4096), "context of 4096"),
        (make_order([1], temperature=math.nan), "out of range"),
        (make_order([1], top_logprobs=1), "does not support logprobs"),
    ],
)
async def test_a_bad_order_is_rejected_and_the_worker_goes_on(worker, order, cause):
    ending = (await worker.run(order)).ending
    assert ending.reason == pb.Ending.REJECTED
    assert cause in ending.detail
    assert len((await worker.run(make_order([1]))).tokens) == 12


async def test_a_step_is_one_frame_for_all_of_a_routers_streams(worker):
    await asyncio.gather(*(worker.run(make_order([n], max_tokens=30)) for n in range(8)))
    with_tokens = [frame for frame in worker.frames if frame.token_ids]
    assert sum(len(frame.token_ids) for frame in with_tokens) == 8 * 30
    assert len(with_tokens) <= 31


async def test_another_router_gets_a_snapshot_events_and_load_but_no_tokens(worker):
    await worker.run(make_order(random_prompt(40)))
    other = WorkerClient(worker.server)
    await eventually(lambda: other.frames)
    assert other.cached_keys == worker.cached_keys != set()
    await worker.run(make_order(random_prompt(50)))
    await eventually(lambda: other.cached_keys == worker.cached_keys)
    assert not any(frame.token_ids for frame in other.frames)
    assert other.frames[-1].load.cached_blocks == len(other.cached_keys)
    numbers = [event.number for frame in other.frames for event in frame.events]
    first = other.frames[0].snapshot.next_event
    assert numbers == list(range(first, first + len(numbers)))
    other.send(pb.Command(snapshot=True))
    await eventually(lambda: other.frames[-1].HasField("snapshot"))
    await other.close()


async def test_a_router_that_goes_away_leaves_no_order_and_no_lease(worker):
    await worker.run(make_order(random_prompt(40), prefill_only=True))
    running = worker.start(make_order([1], max_tokens=4000))
    await eventually(lambda: running.tokens)
    assert (worker.load.leases, worker.load.active_requests) == (1, 1)
    await worker.close()
    await eventually(lambda: not worker.load.leases)
    assert worker.load.active_requests == 0
    await worker.wait_until_idle()


async def test_a_worker_answers_during_a_step_and_a_full_decode_queue_says_busy(
    hold_steps, connect, word_model
):
    worker = await connect(worker_spec(word_model, "decode", pool={"kv_cache_tokens": 64}))
    held_steps = hold_steps()
    outcomes = [worker.start(make_order(random_prompt(50, n))) for n in range(12)]
    await eventually(lambda: outcomes[-1].ending)
    assert outcomes[-1].ending.reason == pb.Ending.BUSY
    held_steps.set()
    await eventually(lambda: all(each.ending for each in outcomes))
    assert sum(each.ending.reason == pb.Ending.LENGTH for each in outcomes) == MAX_QUEUED_KV_CACHES


async def test_a_full_prefill_queue_says_busy(hold_steps, connect, word_model, monkeypatch):
    monkeypatch.setattr(prefill_role, "MAX_QUEUED_TOKENS", 150)
    worker = await connect(worker_spec(word_model, "prefill"))
    hold_steps()
    outcomes = [worker.start(make_order(random_prompt(100, n))) for n in range(3)]
    await eventually(lambda: outcomes[-1].ending)
    assert [each.ending and each.ending.reason for each in outcomes] == [None, None, pb.Ending.BUSY]


async def test_a_failed_step_ends_its_orders_and_the_workers_health(worker, monkeypatch):
    monkeypatch.setattr(SimRunner, "run", lambda *_: 1 / 0)
    for _ in range(2):
        assert (await worker.run(make_order([1]))).ending.reason == pb.Ending.FAILED
    with pytest.raises(RuntimeError, match="step failed"):
        worker.server.engine.check_health()


async def test_orders_are_bounded_in_bytes_until_they_end(worker, hold_steps, monkeypatch):
    first, refused, later = (make_order(random_prompt(100, seed)) for seed in range(3))
    monkeypatch.setattr("worker.worker.MAX_ORDER_BYTES", order_memory_bytes(first) * 3 // 2)
    go = hold_steps()
    running = worker.start(first)
    ending = (await worker.run(refused)).ending
    assert (ending.reason, "memory for orders" in ending.detail) == (pb.Ending.BUSY, True)
    go.set()
    await eventually(lambda: running.ending)
    assert len((await worker.run(later)).tokens) == 12
