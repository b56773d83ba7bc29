"""What the status page says, in a real browser, as keys change and the cluster fails."""

import pytest

from router.control.interface import Decision, PoolTarget, Scaling
from tests.support.api_stack import key_of
from tests.support.browser import open_tab
from tests.support.observed import TENANTS, ObservedStack
from tests.support.workers import worker_spec

pytestmark = [pytest.mark.fleet, pytest.mark.isolated]


async def test_each_key_is_told_what_it_may_do_and_sees_nothing_of_the_last_keys(word_model):
    async with (
        ObservedStack(word_model, tenants=TENANTS, step_ms=100) as stack,
        open_tab(stack.url) as tab,
    ):
        stack.control_plane.state = Scaling({}, [Decision(1e9, "decode", 1, 3, "KV is full")])
        await tab.wait_for("#problems", "Enter an admin's key")
        locked = await tab.text("body")
        await tab.submit("#prompt", "good day")
        await tab.wait_for("#reply-error", "Enter a valid API key")

        await tab.submit("#key", key_of("user"))
        assert "try a prompt" in await tab.wait_for("#problems", "valid, but it is not an admin's")

        for next_key, message in (
            (key_of("user"), "not an admin's"),
            ("wrong", "not valid"),
            ("", "Enter an admin's key"),
        ):
            await tab.submit("#key", key_of("admin"))
            await tab.wait_for("#decisions", "KV is full")
            with stack.saying("day " * 60):
                await tab.submit("#prompt", "good day")
                await tab.wait_for("#reply", "day")
                # The reply is still arriving.
                await tab.submit("#key", next_key)
                await tab.wait_for("#problems", message)
                await stack.wait_until_idle()
            # Hidden elements are searched too.
            html = await tab.evaluate("document.querySelector('main').outerHTML")
            for secret in ("decode-", "127.0.0.1", "KV is full", "Requests/s", "<svg", "day"):
                assert secret not in html
        assert await tab.text("body") == locked
        assert await tab.evaluate("document.getElementById('prompt').value") == ""
        assert tab.faults == []


async def test_a_killed_worker_is_noted_while_its_id_stays_selected(word_model):
    specs = [worker_spec(word_model, "decode")] * 2
    async with ObservedStack(word_model, specs=specs) as stack, open_tab(stack.url) as tab:
        stack.control_plane.state = Scaling({"decode": PoolTarget(2, 2, 2)})
        victim, survivor = sorted(each.worker_id for each in stack.workers)
        await tab.wait_for("#pools", "2 ready, 2 wanted (2 to 2) ready")
        await tab.evaluate("getSelection().selectAllChildren(document.querySelector('#pools td'))")
        await stack.kill(victim)
        pools = await tab.wait_for("#pools", "1 ready, 2 wanted (2 to 2) degraded")
        assert f"{victim} 127.0.0.1 lost Its connection broke at " in pools
        assert pools.index(f"{survivor} 127.0.0.1 ready") < pools.index(victim)
        assert await tab.text("#health") == "degraded"
        assert await tab.text("#problems") == "decode: 1 replica ready, below its minimum of 2"
        assert await tab.evaluate("getSelection().toString()") == victim

        await tab.evaluate("getSelection().selectAllChildren(document.body)")
        await stack.kill(survivor)
        assert (await stack.ask())[0] == 503
        await tab.wait_for("#figures", "Refused / failed 1 / 0")
        assert (await tab.text("#health"), tab.faults) == ("down", [])


async def test_a_cluster_that_stops_answering_is_shown_as_past_until_it_is_back(word_model):
    async with ObservedStack(word_model) as stack, open_tab(stack.url) as tab:
        await tab.wait_for("#health", "ready")
        await tab.call("Network.setBlockedURLs", urls=["*/v1/*"])
        problem = await tab.wait_for("#problems", "was last heard from at ")
        await tab.call("Network.setBlockedURLs", urls=[])
        await tab.wait_for("#health", "ready")
        assert "was ready" not in await tab.text("#pools")
        assert await tab.evaluate("document.querySelectorAll('.stale, .past').length") == 0

        stack._server.should_exit = True
        await tab.wait_for("#health", "unreachable")
        first_age = await tab.wait_for("#heard", "s ago")
        labels = "[...document.querySelectorAll('main .state')].map(e => e.textContent)"
        await tab.submit("#prompt", "good day")
        await tab.wait_for("#reply-error", "No router could be reached")
        await tab.wait_until(f"document.getElementById('heard').textContent != {first_age!r}")
        assert set(await tab.evaluate(labels)) == {"was ready"}
        assert await tab.evaluate("document.querySelectorAll('.state.ready').length") == 0
        assert "fetch" not in problem + await tab.text("body")
        assert tab.faults == []


async def test_a_new_cluster_is_starting_and_its_figures_are_explained(word_model):
    async with ObservedStack(word_model) as stack:
        stack.control_plane.state = Scaling({"decode": PoolTarget(2, 2, 2)})
        async with open_tab(stack.url) as tab:
            pools = await tab.wait_for("#pools", "1 ready, 2 wanted (2 to 2) starting")
            assert (await tab.text("#health"), await tab.text("#problems")) == ("starting", "")
            assert "KV in use cached for reuse, evictable free" in pools

            # A reply of one token ends on the prefill worker, so it is no hand-off.
            await stack.ask(max_tokens=1)
            await tab.wait_for("#figures", "Disaggregated 100%")
            assert "Latest hand-offs None yet." in await tab.text("#pools")
            figures = await tab.text("#figures")
            assert figures.partition("Output tokens/s ")[2][0].isdigit()

            await tab.evaluate("document.getElementById('kind').value = 'completions'")
            await tab.submit("#prompt", "good")
            assert "1 token (0 cached)" in await tab.wait_for("#path", "KV over nixl 1 token in")
            await tab.wait_for("#pools", "1 token over nixl")
            assert tab.faults == []


async def test_a_refused_configuration_is_shown_as_text(word_model):
    async with ObservedStack(word_model) as stack, open_tab(stack.url) as tab:
        stack.control_plane.refused = ["unknown key '<b>slo</b>'"]
        await tab.wait_for("#problems", "stays in force: unknown key '<b>slo</b>'")
