"""Tenants, over HTTP."""

import logging

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from protocol.logs import log
from tests.support.api_stack import ApiStack, bearer, key_of
from tests.support.stack import MODEL
from tests.support.workers import BLOCK_TOKENS, random_prompt

PROMPT = random_prompt(3 * BLOCK_TOKENS + 1)
TENANTS = {
    "a": {"admin": True, "priority": 5},
    "b": {},
    "c": {"cache_group": "a"},
    "d": {"cache_group": "a"},
    "one": {"max_concurrent_requests": 1},
    "poor": {"tokens_per_minute": 60},
}


@pytest.fixture
async def stack(word_model):
    async with ApiStack(word_model, step_ms=1, tenants=TENANTS) as stack:
        yield stack


async def complete(stack, tenant, **body):
    body = {"prompt": PROMPT, "max_tokens": 2} | body
    return await stack.post("/v1/completions", body, bearer(tenant) | {"X-Baton-Trace": "1"})


async def is_cold(stack, tenant, **body):
    """Whether all of the prompt was computed and all of it transferred, or else almost none."""
    before = stack.load("prefill").computed_prompt_tokens
    _, reply = await complete(stack, tenant, **body)
    work = (
        len(PROMPT) - reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        stack.load("prefill").computed_prompt_tokens - before,
        reply["baton"]["transferred_tokens"],
    )
    assert work in ((len(PROMPT),) * 3, (1, 1, 1))
    return work[0] > 1


async def metrics(stack):
    text = await (await stack.http.get("/metrics")).text()
    families = text_string_to_metric_families(text)
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


async def test_every_route_but_the_probes_needs_a_key(stack):
    paths = (await (await stack.http.get("/openapi.json")).json())["paths"]
    served = set()
    for template, (method,) in paths.items():
        path = template.format(id=MODEL, name=MODEL, version=1)
        async with stack.http.request(method, path, headers=bearer("nobody")) as response:
            if response.status == 401:
                assert response.headers["www-authenticate"] == "Bearer"
                assert key_of("nobody") not in await response.text()
            else:
                served.add(path.rpartition("/")[2])
    assert served == {"health", "ready", "live", "metrics", "openapi.json", "status"}
    with pytest.raises(openai.AuthenticationError):
        await stack.chat(tenant="nobody")


async def test_only_an_admin_sees_the_cluster_and_if_so_set_the_metrics(word_model):
    async with ApiStack(word_model, tenants=TENANTS, api={"metrics_need_admin": True}) as stack:
        for path in ("/v1/cluster", "/v1/cluster/activity", "/metrics", "/metrics/targets"):
            answers = [
                await stack.http.get(path, headers=h) for h in ({}, bearer("b"), bearer("a"))
            ]
            assert [answer.status for answer in answers] == [401, 403, 200]


async def test_a_prompt_is_cached_for_its_tenant_or_group_alone(stack):
    colds = [await is_cold(stack, tenant) for tenant in "aabbcd"]
    assert colds == [True, False, True, False, True, False]


async def test_a_callers_salt_narrows_its_cache_and_cannot_select_anothers(stack):
    await complete(stack, "a")
    theirs = stack.orders[-1].cache_salt
    assert await is_cold(stack, "a", cache_salt="x")
    assert not await is_cold(stack, "a", cache_salt="x")
    for salt in ("", "x", "a", theirs):
        assert await is_cold(stack, "b", cache_salt=salt, tenant_name="a", user="a")


async def test_an_order_has_its_tenant_and_a_priority_that_a_request_can_only_lower(stack):
    for tenant, priority in (("a", None), ("a", 2), ("a", -9), ("b", -9)):
        await complete(stack, tenant, priority=priority)
    assert [(o.tenant, o.priority) for o in stack.orders] == [
        ("a", 5),
        ("a", 3),
        ("a", 5),
        ("b", 0),
    ]


async def test_a_place_among_the_concurrent_is_held_until_the_request_ends_in_any_way(stack):
    stream = await stack.chat(tenant="one", stream=True, max_tokens=4000)
    with pytest.raises(openai.RateLimitError, match=r"concurrent requests \(1\)"):
        await stack.chat(tenant="one")
    assert (await complete(stack, "b"))[0] == 200
    assert (await metrics(stack))["baton_tenant_active_requests", "one"] == 1
    await stream.close()
    await stack.wait_until_idle()
    bodies = [{"prompt": ""}, {"logprobs": 1}, {}, {}]
    assert [(await complete(stack, "one", **body))[0] for body in bodies] == [400, 400, 200, 200]
    assert (await metrics(stack))[
        "baton_requests_total", "/v1/chat/completions", "cancelled", "one"
    ] == 1


async def test_a_tenant_over_its_token_rate_is_told_when_to_return(stack):
    # The engine refuses this one, so it is free.
    assert (await complete(stack, "poor", logprobs=1))[0] == 400
    assert (await complete(stack, "poor", max_tokens=110))[0] == 200
    with pytest.raises(openai.RateLimitError, match="60 tokens per minute") as refusal:
        await stack.chat(tenant="poor")
    assert 60 < int(refusal.value.response.headers["retry-after"]) <= 100
    assert (await complete(stack, "b"))[0] == 200


async def test_metrics_count_each_tenants_tokens_and_outcomes_under_our_own_labels(stack):
    for tenant, body in [("b", {}), ("b", {"n": 2}), ("b", {"model": 'x"}\n'}), ("nobody", {})]:
        await complete(stack, tenant, **body)
    await stack.http.get("/v1/models/secret", headers=bearer("b"))
    counted = {
        key: value
        for key, value in (await metrics(stack)).items()
        if value and key[0].startswith(("baton_tenant", "baton_requests_total"))
    }
    assert counted == {
        ("baton_tenant_prompt_tokens_total", "b"): 2 * len(PROMPT),
        ("baton_tenant_cached_tokens_total", "b"): 3 * BLOCK_TOKENS,
        ("baton_tenant_completion_tokens_total", "b"): 6,
        ("baton_requests_total", "/v1/completions", "b", "ok"): 2,
        ("baton_requests_total", "/v1/completions", "b", "invalid"): 1,
        ("baton_requests_total", "/v1/models/{id}", "b", "invalid"): 1,
        ("baton_requests_total", "", "/v1/completions", "denied"): 1,
    }


async def test_a_router_set_to_listen_beyond_loopback_with_no_key_warns(
    word_model, caplog, monkeypatch
):
    monkeypatch.setattr(log, "propagate", True)
    # The stack listens on loopback whatever this says.
    async with ApiStack(word_model, host="0.0.0.0"):
        warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert any("NO API KEY" in each for each in warnings)
