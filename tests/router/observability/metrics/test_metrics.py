"""What a router counts, and how several routers are found and added up."""

import asyncio
import random
import socket
import statistics
from collections import Counter

import aiohttp
import pytest

from protocol.errors import SetupError
from router.observability import metrics_server
from router.observability.metrics.histogram import BOUNDS_S, Histogram, quantile_s
from tests.support.api_stack import bearer
from tests.support.observed import TENANTS, ObservedStack, two_routers
from tests.support.waiting import eventually
from tests.support.workers import BLOCK_TOKENS


def test_quantiles_are_near_those_of_the_values_themselves():
    rng, histogram = random.Random(0), Histogram()
    values_s = [rng.lognormvariate(-3, 1) for _ in range(5000)]
    for each in values_s:
        histogram.observe(each)
    exact_s = statistics.quantiles(values_s, n=20)
    counts = dict(enumerate(histogram.counts))
    assert quantile_s(counts, 0.5) == pytest.approx(exact_s[9], rel=0.1)
    assert quantile_s(counts, 0.95) == pytest.approx(exact_s[18], rel=0.1)
    assert quantile_s({len(BOUNDS_S): 1}, 0.5) == BOUNDS_S[-1]
    assert quantile_s(Counter(), 0.5) is None


async def test_each_token_hand_off_and_byte_is_counted_once(word_model):
    async with ObservedStack(word_model, step_ms=5) as stack:
        await stack.ask(40, max_tokens=6)
        await stack.ask(41, max_tokens=3)
        await stack.wait_until_idle()
        seen, decode = await stack.metrics(), stack.worker("decode")
    for name in ("first_token", "queue", "request_duration"):
        assert seen[f"{name}_seconds_count",] == 2
    assert seen["inter_token_seconds_count",] == seen["inter_token_seconds_bucket", "+Inf"] == 7
    assert seen["transfer_seconds_count", "nixl"] == seen["split_decisions_total", "split"] == 2
    assert seen["split_decisions_total", "local"] == seen["migrations_total",] == 0
    # A prompt takes a step, which is no part of its wait.
    assert seen["first_token_seconds_sum",] - seen["queue_seconds_sum",] >= 2 * 0.004
    in_parts_s = seen["first_token_seconds_sum",] + seen["inter_token_seconds_sum",]
    assert 9 * 0.004 <= in_parts_s <= seen["request_duration_seconds_sum",]
    moved_bytes = 2 * -(-41 // BLOCK_TOKENS) * decode.worker.hello.layout.block_bytes
    labels = "decode", "decode", "nixl", decode.worker_id
    assert seen["worker_transfer_bytes_total", *labels] == moved_bytes
    assert seen["worker_transfer_copy_seconds_total", *labels] > 0


async def test_a_lost_pool_shows_in_migrations_refusals_and_its_gauges(word_model):
    async with ObservedStack(word_model, step_ms=2, split="never") as stack:
        asking = asyncio.create_task(stack.ask(max_tokens=200))
        await eventually(lambda: stack.router.counts.local_sequences)
        await stack.worker("decode").close()
        assert (await asking)[0] == 200
        await stack.worker("prefill").close()
        await eventually(lambda: not stack.router.model.dispatcher.workers)
        assert (await stack.ask())[0] == 503
        seen = await stack.metrics()
        stack.workers.clear()
    assert seen["migrations_total",] == seen["refusals_total", "not_ready"] == 1
    assert (seen["pool_degraded", "decode"], seen["pool_ready_replicas", "decode"]) == (1, 0)
    assert not [key for key in seen if key[0].startswith("worker_")]


async def test_each_listed_port_gives_its_routers_metrics_under_the_same_keys_and_no_api(
    word_model,
):
    api = {"metrics_need_admin": True}
    async with (
        two_routers(word_model, tenants=TENANTS, api=api) as (first, second),
        aiohttp.ClientSession() as http,
    ):
        await second.ask()
        targets = await first.get("/metrics/targets")
        assert [each["labels"]["router"] for each in targets] == ["router-0", "router-1"]
        for served, target in enumerate(targets):
            url = f"http://{target['targets'][0]}"
            text = await (await http.get(f"{url}/metrics", headers=bearer("admin"))).text()
            assert f"baton_first_token_seconds_count {served}.0\n" in text
            for path in ("/metrics", "/history"):
                assert (await http.get(url + path, headers=bearer("user"))).status == 403
            assert (await http.get(f"{url}/v1/models", headers=bearer("admin"))).status == 404


async def test_activity_covers_every_router_and_names_one_that_does_not_answer(word_model):
    async with two_routers(word_model, tenants=TENANTS) as (first, second):
        for stack, length in ((first, 48), (second, 48), (second, 32)):
            await stack.ask(length)
        first.close_slot()
        second.close_slot()
        activity = await first.get("/v1/cluster/activity?seconds=600")
        await second.router.close()
        partial = await first.get("/v1/cluster/activity")
    minute = activity["last_minute"]
    assert sum(2 * each["tokens_per_s"] for each in activity["points"]) == 3 * 4
    assert (minute["split_rate"], minute["hit_rate"]) == (1, 2 * BLOCK_TOKENS / 128)
    assert 0 < minute["first_token_ms"]["p50"] < minute["first_token_ms"]["p95"]
    assert [each["transferred_tokens"] for each in activity["paths"]][::2] == [32, 48]
    assert (activity["silent_routers"], partial["silent_routers"]) == ([], ["router-1"])
    assert len(partial["paths"]) == 1


async def test_activity_refuses_a_span_that_is_not_kept(word_model):
    async with ObservedStack(word_model) as stack:
        for seconds in ("", "x", "-1", "601", "²", "9" * 5000):
            response = await stack.http.get("/v1/cluster/activity", params={"seconds": seconds})
            assert (await response.json())["error"]["param"] == "seconds"


async def test_a_router_with_no_free_port_says_which_it_tried(monkeypatch):
    monkeypatch.setattr(metrics_server, "PORTS_TRIED", 1)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(
            SetupError, match=f"metrics_port: ports {port} to {port} are all in use"
        ):
            await metrics_server.MetricsServer(lambda scope, receive, send: None).open(
                "127.0.0.1", port
            )
