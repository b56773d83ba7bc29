"""A worker that changes its role under real routers, in virtual time."""

import asyncio

import pytest

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from protocol.errors import SetupError
from router.observability.metrics.shared import worker_metrics
from tests.support.simulated import Cluster, in_virtual_time, until
from tests.support.workers import random_prompt
from worker.settings import Batching


def roles_seen(cluster, worker_id):
    return {each.dispatcher.workers[worker_id].hello.role for each in cluster.routers}


@in_virtual_time
async def test_it_keeps_its_streams_and_its_cache_and_every_router_follows():
    cluster = await Cluster(split="always").start("auto", "auto", routers=2)
    prompt = random_prompt(640, 0)
    stream = cluster.call(prompt, 100)
    await until(lambda: stream.times_s)
    changed = stream.trace.decode_worker
    cluster.change_role(changed)
    await asyncio.sleep(0.01)
    assert roles_seen(cluster, changed) == {"prefill"}
    later = await cluster.call([*prompt, 101], router=cluster.routers[1]).succeeded()
    assert (later.trace.prefill_worker, later.state.cached_tokens) == (changed, 640)
    assert (await stream.succeeded()).trace.migrations == 0
    samples = next(worker_metrics(cluster.routers[0].dispatcher.workers.values())).samples
    assert {each.labels["worker"]: each.labels["role"] for each in samples}[changed] == "prefill"
    cluster.change_role(changed)
    await cluster.settle()
    assert (await cluster.call(prompt).succeeded()).trace.prefill_worker is None


@in_virtual_time
async def test_a_new_prefill_worker_takes_short_steps_until_its_streams_have_ended():
    cluster = await Cluster(split="always").start("auto", "auto", step_tokens=2048)
    stream = cluster.call(random_prompt(16, 0), 100)
    await until(lambda: stream.times_s)
    cluster.change_role(changed := stream.trace.decode_worker)
    await asyncio.sleep(0.01)
    beside = await cluster.call(random_prompt(2048, 1), 2).succeeded()
    await stream.succeeded()
    alone = await cluster.call(random_prompt(2048, 2), 2).succeeded()
    assert {beside.trace.prefill_worker, alone.trace.prefill_worker} == {changed}
    # A step takes 10 ms, and 0.1 ms for each prompt token: 61 ms for 512 and 215 ms for 2,048.
    assert stream.longest_gap_s < 0.07
    assert alone.trace.prefill_ms == pytest.approx(215, abs=3)


def test_its_engine_is_built_for_both_roles(word_model):
    def engine(**keys):
        pools = {"gpus": {"role": "auto"} | keys}
        config = parse_config({"model": str(word_model), "engine": "sim", "pools": pools})
        return draw_blueprint(config, 0).pools[0].engine

    assert engine().batching == Batching(8192, 512)
    assert engine().role_batching == {"prefill": Batching(8192, 256), "decode": Batching(2048, 512)}
    assert {each.step_tokens for each in engine(step_tokens=600).role_batching.values()} == {600}


@pytest.mark.parametrize("name", ["trtllm", "vllm"])
def test_an_engine_that_cannot_change_role_refuses_by_name(name):
    config = parse_config({"engine": name, "pools": {"gpus": {"role": "auto"}}})
    refusal = f"pools.gpus: role: auto needs engine: builtin or sim, but .* engine is {name}"
    with pytest.raises(SetupError, match=refusal):
        draw_blueprint(config, 8)
