"""The rules, the dashboard and every gauge, in a real Prometheus."""

import asyncio
import subprocess
import time
from contextlib import ExitStack
from unittest import mock

import pytest

from protocol.worker_pb2 import Load
from router.control.interface import PoolTarget, Scaling
from tests.monitoring.prometheus import (
    PANELS_THAT_NEED_MODELS,
    SHIPPED,
    dashboard_queries,
    run_prometheus,
)
from tests.support.api_stack import key_of
from tests.support.models_stack import ModelsStack, tenant
from tests.support.observed import TENANTS, require_program, two_routers
from tests.support.waiting import DEADLINE_S, wait_until
from tests.support.workers import BLOCK_TOKENS, random_prompt, worker_spec
from worker.engines.sim.settings import SimSettings

pytestmark = pytest.mark.fleet
KV_TOKENS = 2048
# They say what is configured, so their values are checked instead.
CONSTANT_GAUGES = {
    "baton_worker_kv_capacity_blocks": [KV_TOKENS // BLOCK_TOKENS] * 4,
    "baton_first_token_objective_seconds": [60] * 2,
}
# Traffic alone does not move these.
FAULT_GAUGES = ("baton_pool_", "baton_worker_transfer_slow", "baton_worker_unresponsive")


@pytest.mark.parametrize("task", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(task):
    require_program("promtool", "prometheus")
    subprocess.run(["promtool", *task.split()], cwd=SHIPPED, check=True)


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def see_gauges_move(prometheus, but=()):
    kinds = prometheus.get("metadata").items()
    gauges = {name for name, (about,) in kinds if about["type"] == "gauge"}
    assert gauges > CONSTANT_GAUGES.keys()
    still = [each for each in gauges - CONSTANT_GAUGES.keys() if not each.startswith(but)]
    deadline_s = time.monotonic() + DEADLINE_S
    while still := [each for each in still if not prometheus.values(f"changes({each}[5m]) > 0")]:
        assert time.monotonic() < deadline_s, f"these never moved: {still}"
        time.sleep(0.2)


async def ask_again_and_again(stack, client, stop):
    """Each outgrows the room that it is given at first."""
    statuses = []
    while not stop.is_set():
        prompt = random_prompt(300, f"{client} {len(statuses)}")
        statuses.append((await stack.ask(prompt, max_tokens=250))[0])
    return statuses


async def test_every_gauge_moves_every_panel_has_data_and_nothing_counts_twice(
    word_model, tmp_path
):
    sim = SimSettings(step_ms=2, prefill_tokens_per_s=3000)
    sizes = {
        "pool": {"kv_cache_tokens": KV_TOKENS, "host_kv_cache_gib": 1},
        "max_context_tokens": 1024,
    }
    settings = {
        "specs": [
            worker_spec(word_model, role, sim=sim, **sizes) for role in ("prefill", "decode")
        ],
        "tenants": TENANTS,
        "api": {"metrics_need_admin": True},
        "slo": {"ttft_ms": 60_000},
    }
    async with two_routers(word_model, **settings) as routers:
        first, decode = routers[0], routers[0].worker("decode")
        first.control_plane.state = scaling(PoolTarget(1, 2, 1))
        with ExitStack() as running:
            prometheus = await asyncio.to_thread(
                running.enter_context, run_prometheus(tmp_path, first.url, key_of("admin"))
            )

            stop = asyncio.Event()
            load = asyncio.gather(
                *(ask_again_and_again(routers[n % 2], n, stop) for n in range(32))
            )
            await until(lambda: prometheus.values("baton_worker_preemptions_total > 0"))
            # A lease lasts milliseconds, unless its reader is slow.
            with slow_reader(decode):
                await asyncio.to_thread(see_gauges_move, prometheus, but=FAULT_GAUGES)
            stop.set()
            statuses = [status for each in await load for status in each]

            # Simulated blocks are a few bytes, so the meter is told of a large copy.
            decode.exchange.meter.record("nixl", 1 << 30, seconds=10)
            first.control_plane.state = scaling(PoolTarget(2, 4, 3, problem="no node"))
            first.worker("prefill").worker.announce(Load.STUCK)
            await asyncio.to_thread(see_gauges_move, prometheus)

            def panel(title, legend):
                return prometheus.values(dashboard_queries()[title, legend])

            ok = 'sum(baton_requests_total{outcome="ok"})'
            await until(lambda: prometheus.values(ok) == [statuses.count(200)])
            await until(lambda: panel("Workers, wanted and ready", "{{pool}} ready") == [0, 1])
            await until(lambda: len(prometheus.values("baton_worker_transfer_slow == 1")) == 2)
            assert panel("Unresponsive or slow workers", "slow over {{transport}}") == [1]
            cached = sorted(first.load(role).cached_blocks for role in ("prefill", "decode"))
            assert panel("KV blocks cached and needed", "cached in {{pool}}") == cached
            for gauge, values in CONSTANT_GAUGES.items():
                assert prometheus.values(gauge) == values
            assert [title for title, _ in prometheus.empty_panels()] == PANELS_THAT_NEED_MODELS
            assert prometheus.rule_errors() == []
            for alert in ("BatonPoolDegraded", "BatonSlowTransport", "BatonWorkerUnresponsive"):
                await until(lambda alert=alert: prometheus.values(f'ALERTS{{alertname="{alert}"}}'))


async def test_the_dashboard_tells_models_apart(word_model, tmp_path):
    document = {
        "model": str(word_model),
        "models": {"old": {}, "new": {}},
        "traffic": {"chat": {"old": 0.5, "new": 0.5}},
        "tenants": [tenant("admin", admin=True)],
    }
    queries = [query for (_, legend), query in dashboard_queries().items() if "model" in legend]
    async with ModelsStack(document) as stack:
        with ExitStack() as running:
            scraping = run_prometheus(tmp_path, stack.url, key_of("admin"), routers=1)
            prometheus = await asyncio.to_thread(running.enter_context, scraping)
            async with asyncio.timeout(DEADLINE_S):
                while queries := [each for each in queries if len(prometheus.values(each)) != 2]:
                    for number in range(8):
                        await stack.chat("chat", f"w{100 + number}", "admin")
                    await asyncio.sleep(0.2)


def scaling(target):
    return Scaling(dict.fromkeys(("decode", "router"), target))


def slow_reader(worker):
    pull = worker.exchange.pull

    async def late_pull(*args, **options):
        await asyncio.sleep(0.6)
        return await pull(*args, **options)

    return mock.patch.object(worker.exchange, "pull", late_pull)
