"""A running router takes new tenants, SLOs, aliases and shares from the registry."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from cluster.autoscaling.rules import Rules
from cluster.config.file import parse_config
from cluster.config.live import live_notices
from protocol import live
from protocol.errors import SetupError
from router.live_settings import LiveSettings
from tests.support.api_stack import bearer
from tests.support.models_stack import QUICK_SIM, ModelsStack, tenant
from tests.support.waiting import eventually

LONG = "good day " * 40


@pytest.fixture
def document(word_model):
    return {
        "model": str(word_model),
        "models": {"blue": {}, "green": {}},
        "traffic": {"chat": {"blue": 1, "green": 0}},
        "tenants": [tenant("a"), tenant("b")],
    }


def settings_of(document):
    return LiveSettings.decode(live_notices(parse_config(QUICK_SIM | document), {})["settings"])


@pytest.mark.heavy
async def test_a_rotated_key_finds_the_cache_of_the_old_one(document):
    async with ModelsStack(document) as stack:
        await stack.chat("blue", LONG, tenant="a")
        rotated = tenant("new") | {"name": "a"}
        stack.router.update(settings_of(document | {"tenants": [rotated, tenant("c")]}))
        assert [(await stack.chat("blue", tenant=key))[0] for key in "ab"] == [401, 401]
        replies = [(await stack.chat("blue", LONG, tenant=key))[1] for key in ("new", "c")]
        cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies]
        assert cached == [64, 0]


@pytest.mark.heavy
async def test_a_stream_outlives_its_tenant(document):
    async with ModelsStack(document | {"sim": {"step_ms": 1}}) as stack:
        body = {"model": "blue", "prompt": "good", "max_tokens": 200, "stream": True}
        async with stack.http.post("/v1/completions", json=body, headers=bearer("a")) as response:
            await response.content.readline()
            stack.router.update(settings_of(document | {"tenants": [tenant("b")]}))
            rest = await response.text()
        assert '"finish_reason":"length"' in rest


@pytest.mark.heavy
async def test_shares_aliases_and_the_slo_change_and_a_broken_change_changes_nothing(document):
    async def answerer(name):
        status, reply = await stack.chat(name, tenant="a")
        return reply["model"] if status == 200 else status

    green = {"api": {"model_aliases": ["next"]}, "slo": {"ttft_ms": 9000, "tpot_ms": 70}}
    changed = document | {"models": {"blue": {}, "green": green}, "traffic": {"chat": {"green": 1}}}
    async with ModelsStack(document) as stack:
        with pytest.raises(SetupError, match="UNSET holds no key"):
            stack.router.update(
                settings_of(changed | {"tenants": [{"name": "a", "api_key_env": "UNSET"}]})
            )
        assert [await answerer("chat"), await answerer("next")] == ["blue", 404]
        stack.router.update(settings := settings_of(changed))
        worker = stack.worker("green").worker
        submit, orders = worker.submit, []
        worker.submit = lambda order, session: (orders.append(order), submit(order, session))
        assert [await answerer("chat"), await answerer("next")] == ["green", "next"]
        assert [order.due_in_ms for order in orders] == [9000, 9000]
    blueprint = stack.blueprint
    rules = Rules.of_models(blueprint.routing.models, blueprint.pools, parse_config({}).autoscaling)
    rules = rules.with_objectives({key: each.slo.tpot_ms for key, each in settings.models.items()})
    assert {key: each.tpot_ms for key, each in rules.by_model().items()} == {
        "blue": None,
        "green": 70,
    }


@pytest.mark.heavy
async def test_an_old_router_still_serves_a_name_that_has_moved_to_a_model_it_lacks(document):
    traffic = {"chat": {"red": 1}, "new": {"red": 1}}
    moved = document | {"models": document["models"] | {"red": {}}, "traffic": traffic}
    async with ModelsStack(document) as stack:
        stack.router.update(settings_of(moved))
        assert (await stack.chat("chat", tenant="a"))[1].get("model") == "blue"
        assert (await stack.chat("new", tenant="a"))[0] == 404


async def test_a_follower_reports_a_refusal_and_takes_the_next_text(monkeypatch):
    monkeypatch.setattr(live, "_POLL_S", 0.001)
    monkeypatch.setattr("protocol.registry.POST_INTERVAL_S", 0.001)
    texts, taken, posted = [b"broken"], [], []
    registry = SimpleNamespace(
        notice=lambda _notice: texts[-1],
        post=lambda _roster, _name, entry: posted.append(msgspec.json.decode(entry)),
        withdraw=lambda *_: None,
    )

    async def apply(text):
        taken.append(text)
        if text == b"broken":
            raise SetupError("it is broken")

    following = asyncio.create_task(live.follow(registry, "settings", "router-1", apply))
    await eventually(lambda: posted and posted[-1]["refusal"] == "it is broken")
    texts.append(b"mended")
    await eventually(lambda: posted[-1]["digest"] == live.notice_digest(b"mended"))
    following.cancel()
    assert (taken, posted[-1]["refusal"]) == ([b"broken", b"mended"], "")
