"""The status page in a real browser."""

import asyncio
from dataclasses import replace

import pytest

from router.control.interface import Decision, PoolTarget, Scaling
from tests.support.api_stack import key_of
from tests.support.browser import open_tab
from tests.support.dialect_models import dialect_models  # noqa: F401 (a fixture)
from tests.support.models_stack import ModelsStack, tenant
from tests.support.observed import TENANTS, ObservedStack, two_routers
from tests.support.workers import worker_spec

pytestmark = [pytest.mark.fleet, pytest.mark.isolated]
HOSTILE = """<img src=x onerror="document.title='owned'"></script><b>&amp;</b>"""


async def test_an_admin_sees_both_routers_traffic_and_a_tenant_only_its_own_path(word_model):
    async with (
        two_routers(word_model, tenants=TENANTS, step_ms=2) as (first, second),
        open_tab(f"{first.url}/status") as tab,
    ):
        prefill, decode = (each.worker_id for each in first.workers)
        await tab.wait_for("#problems", "Enter an admin's key")
        await tab.submit("#key", "ключ")
        await tab.wait_for("#problems", "This key is not valid")

        await second.ask(123)
        await tab.submit("#key", key_of("user"))
        await tab.submit("#prompt", "good day")
        path = await tab.wait_for("#path", f"Decode on {decode}")
        assert f"Prefill on {prefill}" in path
        assert "KV over nixl" in path
        assert await tab.text("#reply")
        assert (await tab.text("#health"), await tab.text("#pools")) == ("locked", "")

        await tab.submit("#key", key_of("admin"))
        pools = await tab.wait_for("#pools", f"{prefill} 123 tokens over nixl")
        assert "router-1 on 127.0.0.1" in pools
        await tab.wait_for("#figures", "Disaggregated 100%")
        # A request's later tokens may fall in the next slot of the history.
        lines = "[...document.querySelectorAll('#charts path')]"
        await tab.wait_until(f"{lines}.filter(line => line.getTotalLength() > 0).length == 7")

        # It keeps itself up to date.
        asking = asyncio.create_task(second.ask(2048, max_tokens=2000))
        await tab.wait_for("#pools", f"{decode} 127.0.0.1 ready 1 0 ")
        assert await tab.evaluate("document.querySelectorAll('.bar .used')[1].offsetWidth") > 20
        asking.cancel()
        await second.router.close()
        await tab.wait_for("#problems", "router-1 does not answer")

        await tab.resize(390, 800)
        assert await tab.evaluate("document.documentElement.scrollWidth") <= 390
        assert await tab.evaluate("localStorage.length + sessionStorage.length") == 0
        assert all(url.startswith((first.url, "data:")) for url in tab.requested_urls)
        assert not [url for url in tab.requested_urls if key_of("admin") in url]
        assert tab.faults == []


async def test_hostile_text_stays_text_and_a_lost_router_is_said(dialect_models):  # noqa: F811
    folder = dialect_models["hermes"]
    specs = [replace(worker_spec(folder, "decode"), pool_name=HOSTILE)]
    async with (
        ObservedStack(folder, specs=specs) as stack,
        open_tab(f"{stack.url}/status") as tab,
    ):
        stack.control_plane.listed[0]["id"] = HOSTILE
        stack.control_plane.state = Scaling(
            {HOSTILE: PoolTarget(1, 4, 3, HOSTILE, HOSTILE)},
            [Decision(1e9, HOSTILE, 1, 3, HOSTILE)],
        )
        await tab.wait_for("#problems", f"{HOSTILE}: {HOSTILE}")
        await tab.evaluate("document.getElementById('kind').value = 'completions'")
        with stack.saying(HOSTILE[:60]):
            await tab.submit("#prompt", HOSTILE)
            await tab.wait_for("#path", f"Decode on {HOSTILE}")
        assert await tab.text("#reply") == HOSTILE[:60]
        assert f"{HOSTILE} 1 → 3 {HOSTILE}" in await tab.text("#decisions")
        assert "1 ready, 3 wanted (1 to 4) degraded" in await tab.text("#pools")
        assert await tab.evaluate("document.querySelectorAll('img, b').length") == 0
        assert (await tab.evaluate("document.title"), tab.faults) == ("Baton", [])

        await tab.submit("#prompt", "word " * 5000)
        await tab.wait_for("#reply-error", "maximum context length")
        stack._server.should_exit = True
        await tab.wait_for("#health", "unreachable")


async def test_it_lists_the_models_and_sends_a_prompt_to_the_one_that_is_chosen(word_model):
    document = {
        "model": str(word_model),
        "models": {"chat": {}, "code": {}, "idle": {}, "broken": {}},
        "traffic": {"assistant": {"chat": 0.9, "code": 0.1}},
        "tenants": [tenant("admin", admin=True), tenant("user", models=["chat", "code"])],
    }
    stack = ModelsStack(document, without_workers=["idle", "broken"])
    failed = PoolTarget(1, 1, 1, problem="a replica failed to start: no weights")
    stack.control_plane.state = Scaling(
        {"idle-decode": PoolTarget(0, 1, 0), "broken-decode": failed}
    )
    async with stack, open_tab(f"{stack.url}/status") as tab:
        offered = "[...document.querySelectorAll('#try-model option')].map(o => o.value).join()"
        await tab.wait_for("#problems", "Enter an admin's key")
        await tab.submit("#key", key_of("user"))
        await tab.wait_until(f"{offered} == 'chat,code,assistant'")
        await tab.evaluate("document.getElementById('try-model').value = 'code'")
        await tab.submit("#prompt", "good day")
        await tab.wait_for("#path", "Decode on code-decode")

        await tab.submit("#key", key_of("admin"))
        await tab.wait_for("#problems", "The model broken cannot serve: pool broken-decode: a rep")
        pools = await tab.wait_for("#pools", "0% 0 / 0 idle asleep 0")
        assert "assistant is split between chat 90%, code 10%" in pools
        assert await tab.text("#health") == "degraded"
        await tab.wait_until(f"{offered} == 'chat,code,idle,broken,assistant'")
        assert tab.faults == []
