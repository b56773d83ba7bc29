"""`baton status`, against real routers."""

import asyncio
import json
import os
import re
import signal
import time

import pytest
from rich.console import Console

from cluster.tools.status.output import show_once
from cluster.tools.status.source import Source
from cluster.tools.status.view import draw_failure
from protocol.errors import SetupError
from router.control.interface import Decision, PoolTarget, RoleChange, Scaling
from tests.support.api_stack import key_of
from tests.support.cluster import BATON, free_port
from tests.support.models_stack import ModelsStack
from tests.support.observed import TENANTS, ObservedStack, two_routers

MISSING = "2 replicas wait for a node with an H200 [/bold] \x1b[2J"


async def test_it_names_what_is_missing_beside_what_serves(word_model, capsys):
    async with two_routers(word_model, tenants=TENANTS) as (first, second):
        first.control_plane.state = Scaling(
            {"decode": PoolTarget(1, 4, 3, "KV is 93% full", MISSING)},
            [Decision(1e9, "decode", 1, 3, "KV is 93% full")],
            [RoleChange(1e9, "gpus", "gpus-1", "decode", "prefill", "Prompts have grown")],
        )
        first.control_plane.refused = ["baton.yaml is empty"]
        await second.ask()
        await first.wait_until_idle()
        second.close_slot()
        source = Source(f"{first.url.removeprefix('http://')}/v1/", f"{key_of('admin')}\n")
        await asyncio.to_thread(show_once, source, as_json=False)
        text = capsys.readouterr().out
        await asyncio.to_thread(show_once, source, as_json=True)
        status = json.loads(capsys.readouterr().out)
    lines = [" ".join(each.split()) for each in text.splitlines()]
    assert "! decode: 2 replicas wait for a node with an H200 [/bold] [2J" in lines
    assert "was refused, so the previous one stays in force: baton.yaml is empty" in " ".join(lines)
    assert "decode decode degraded 1 3 1-4 KV is 93% full" in lines
    assert f"{first.worker('prefill').worker_id} prefill 127.0.0.1 ready 0 0 0% 0" in lines
    assert lines[-4].endswith("decode 1 -> 3 KV is 93% full")
    assert lines[-1].endswith("gpus-1 decode -> prefill Prompts have grown")
    assert ("disaggregated 100%" in text, "router-1" in text, "\x1b" in text) == (True, True, False)
    assert status["pools"][1]["problem"] == MISSING
    assert status["activity"]["last_minute"]["split_rate"] == 1


async def test_it_tells_a_pool_that_is_starting_from_one_that_lost_a_worker(word_model, capsys):
    async with ObservedStack(word_model) as stack:
        stack.control_plane.state = Scaling({"prefill": PoolTarget(2, 2, 2)})
        decode = stack.worker("decode").worker_id
        await stack.kill("decode")
        await asyncio.to_thread(show_once, Source(stack.url, ""), as_json=False)
    text = " ".join(capsys.readouterr().out.split())
    assert "prefill prefill starting 1 2" in text
    assert "decode decode down 0" in text
    assert f"{decode} decode 127.0.0.1 lost at " in text


async def test_each_way_to_fail_is_one_line_that_says_what_to_do(word_model):
    async with ObservedStack(word_model, tenants=TENANTS) as stack:
        for url, key, cause in [
            (stack.url, "", "Bearer KEY`; set OPENAI_API_KEY to an admin key"),
            (stack.url, key_of("user"), "needs an admin's key; set OPENAI_API_KEY to an admin key"),
            (stack.url, "two words", "OPENAI_API_KEY has a space"),
            (f"{stack.url}/elsewhere", "", "HTTP 404"),
            (stack.url.replace("//", "//me:word@"), "", "cannot hold a password"),
            (f"127.0.0.1:{free_port()}", "", "nothing answers there"),
            ("ftp://127.0.0.1", "", "not an http or https URL"),
        ]:
            with pytest.raises(SetupError, match=cause):
                await asyncio.to_thread(lambda url=url, key=key: Source(url, key).read())


async def test_watching_outlasts_the_cluster_and_ends_quietly(word_model, capsys):
    began_unix_s = time.time()
    async with ObservedStack(word_model) as stack:
        watcher = await asyncio.create_subprocess_exec(
            *[*BATON, "status", "--url", stack.url, "--watch", "--json"],
            env=os.environ | {"OPENAI_API_KEY": ""},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        status = json.loads(await watcher.stdout.readline())
    try:
        assert len(status["workers"]) == 2
        while "error" not in status:
            status = json.loads(await watcher.stdout.readline())
        assert status["error"].startswith(f"cannot get {stack.url}/v1/cluster")
        assert began_unix_s < status["last_heard_unix_s"] < time.time()
        Console().print(draw_failure(status))
        assert "The cluster last answered at" in capsys.readouterr().out
    finally:
        watcher.send_signal(signal.SIGINT)
    assert ((await watcher.communicate())[1], watcher.returncode) == (b"", 0)


@pytest.mark.heavy
async def test_it_shows_each_model_and_why_one_cannot_serve(word_model, capsys):
    document = {
        "model": str(word_model),
        "models": {"chat": {}, "idle": {}, "broken": {}},
        "traffic": {"assistant": {"chat": 0.9, "idle": 0.1}},
    }
    async with ModelsStack(document, without_workers=["idle", "broken"]) as stack:
        problem = "a replica failed to start: no weights"
        targets = {
            "idle-decode": PoolTarget(0, 1, 0),
            "broken-decode": PoolTarget(1, 1, 1, "", problem),
        }
        stack.control_plane.state = Scaling(targets)
        await asyncio.gather(stack.chat("chat"), stack.chat("broken"))
        stack.router.history.close_slot(round(time.time()))
        await asyncio.to_thread(show_once, Source(stack.url, ""), as_json=False)
    lines = [" ".join(each.split()) for each in capsys.readouterr().out.splitlines()]
    assert f"! the model broken cannot serve: pool broken-decode: {problem}" in lines
    assert f"idle asleep 0 0.0 - - - 0 0 {word_model}" in lines
    assert f"broken failed 0 0.0 - - - 1 0 {word_model}" in lines
    assert any(re.fullmatch(r"chat ready 1 0\.\d \S+ ms \S+ ms 0% 0 0 .*", line) for line in lines)
    assert "assistant chat 90%, idle 10%" in lines
