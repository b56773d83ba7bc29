"""With attention data parallelism, a real router takes each rank for a worker of its own."""

import asyncio

import pytest

from cluster.config.blueprint import ROLES
from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.workers import ACCESS, BLOCK_TOKENS, random_prompt
from tests.trtllm_standin.model import greedy_reply
from worker.server import replica_servers

RANKS = {"tensor_parallel": 3, "engine_args": {"enable_attention_dp": True}}


class RankStack(Stack):
    async def add_worker(self, spec):
        for server in replica_servers(spec, ROLES[spec.pool_name], "127.0.0.1", ACCESS):
            await server.start()
            await self.join(server)

    def executor(self, role):
        return self.worker(role).engine._runtime._llm._executor


@pytest.fixture
async def stack(spec_for):
    async with RankStack(spec_for("decode", pool=RANKS)) as stack:
        yield stack


def rank_of(worker_id):
    return int(worker_id.rpartition("-rank")[2])


async def test_a_prompt_returns_to_the_one_rank_that_has_it_cached(stack):
    views = stack.router.model.dispatcher.workers
    for seed in range(5):
        prompt = random_prompt(20 * BLOCK_TOKENS + 1, seed)
        before = {name: len(view.index.keys) for name, view in views.items()}
        served_by = (await stack.greedy(prompt)).trace["decode_worker"]
        assert stack.executor("decode").history[-1].rank == rank_of(served_by)
        before[served_by] += 20
        await eventually(lambda n=before: n == {k: len(v.index.keys) for k, v in views.items()})

        again = await stack.greedy(prompt)
        assert (again.trace["decode_worker"], again.cached_tokens) == (served_by, 20 * BLOCK_TOKENS)


async def test_each_rank_reports_its_own_load_and_takes_its_share(stack):
    executor = stack.executor("decode")
    replies = [asyncio.create_task(stack.greedy(random_prompt(1000), 3000))]
    await eventually(lambda: any(stack.load(each.worker_id).used_blocks for each in stack.workers))
    executor.paused = True
    assert sum(bool(stack.load(each.worker_id).used_blocks) for each in stack.workers) == 1

    replies += [asyncio.create_task(stack.greedy(random_prompt(2000, n), 2000)) for n in range(5)]
    await eventually(lambda: len(executor.requests) == 6)
    loads = [stack.load(each.worker_id).active_requests for each in stack.workers]
    assert loads == [sum(each.rank == rank for each in executor.requests) for rank in range(3)]
    assert all(loads)
    for each in replies:
        each.cancel()
    executor.paused = False
    await stack.wait_until_idle()


async def test_kv_moves_between_any_two_ranks(spec_for):
    specs = [spec_for(role, pool=RANKS) for role in ROLES]
    async with RankStack(*specs, split="always", policy="round_robin") as stack:
        prompts = [random_prompt(100, seed) for seed in range(6)]
        replies = [await stack.greedy(each) for each in prompts]
        assert [each.tokens for each in replies] == [greedy_reply(each, 8) for each in prompts]
        assert all(each.trace["transferred_tokens"] == 100 for each in replies)
        for role in ROLES:
            assert {rank_of(each.trace[f"{role}_worker"]) for each in replies} == {0, 1, 2}
            assert stack.executor(role).misuses == []
        await stack.wait_until_idle()


async def test_the_ranks_count_as_one_replica(stack):
    async with stack.http.get("/v1/cluster") as response:
        status = await response.json()
    assert (len(status["workers"]), status["pools"][0]["ready_workers"]) == (3, 1)
    async with stack.http.post(f"/v1/cluster/workers/{stack.workers[1].worker_id}/drain") as answer:
        assert (await answer.json())["error"]["code"] == "last_worker"


async def test_one_library_serves_the_ranks_until_the_last_has_closed(spec_for):
    servers = replica_servers(spec_for("decode", pool=RANKS), ROLES["decode"], "127.0.0.1", ACCESS)
    for server in servers:
        await server.start()
    (executor,) = {server.engine._runtime._llm._executor for server in servers}
    for server in servers:
        assert not executor.is_shutdown()
        await server.close()
    assert executor.is_shutdown()


async def test_a_dead_library_fails_every_rank(stack):
    stack.executor("decode").crash(RuntimeError("a rank has died"))
    views = stack.router.model.dispatcher.workers.values()
    await eventually(lambda: all(view.state == "stuck" for view in views))
    for server in stack.workers:
        with pytest.raises(RuntimeError, match="TensorRT-LLM failed"):
            server.engine.check_health()
