"""Who may drain a worker, and `baton drain`. A live cluster's test has the replacement."""

import asyncio

import pytest

from cluster.tools.drain import drain_worker
from cluster.tools.status.source import Source
from protocol.errors import SetupError
from tests.support.api_stack import ApiStack, bearer
from tests.support.waiting import eventually


def watch(worker):
    asked = []
    worker.worker.on_drain_request = lambda: asked.append(worker.worker_id)
    return asked


async def drain(stack, headers=None, worker="decode"):
    path = f"/v1/cluster/workers/{stack.worker(worker).worker_id}/drain"
    status, answer = await stack.post(path, b"", headers)
    return status if status == 200 else (status, answer["error"]["message"])


async def test_with_tenants_it_needs_an_admins_key_from_no_other_origin(word_model):
    tenants = {"ops": {"admin": True}, "web": {}}
    async with ApiStack(word_model, tenants=tenants, api={"cors_origins": ("*",)}) as stack:
        asked = watch(stack.worker("decode"))
        callers = [None, bearer("web"), bearer("ops") | {"Origin": "https://example.org"}]
        assert [(await drain(stack, each))[0] for each in callers] == [401, 403, 403]
        assert await drain(stack, bearer("ops") | {"Host": "baton.example.org"}) == 200
        await eventually(lambda: asked)
        assert len(asked) == 1


async def test_with_no_tenants_only_this_machines_own_callers_may(word_model):
    async with ApiStack(word_model) as stack:
        for headers, cause in (
            ({"Origin": "http://localhost:3000"}, "another web origin"),
            ({"Origin": "null"}, "another web origin"),
            ({"Origin": "http://example.org", "Host": "example.org"}, "called as localhost"),
            ({"Host": "["}, "called as localhost"),
        ):
            status, message = await drain(stack, headers)
            assert (status, cause in message) == (403, True)
        assert await drain(stack, {"Origin": stack.url}) == 200


async def test_with_no_tenants_nobody_may_if_the_api_listens_beyond_loopback(word_model):
    # The stack itself stays on loopback, whatever its router is told.
    async with ApiStack(word_model, host="0.0.0.0") as stack:
        status, message = await drain(stack)
        assert (status, "only when the API listens on loopback" in message) == (403, True)


async def test_the_command_names_an_unknown_worker_and_spares_the_last_one(word_model):
    async with ApiStack(word_model) as stack:

        async def run(worker_id, **options):
            await asyncio.to_thread(drain_worker, Source(stack.url, ""), worker_id, 0, **options)

        with pytest.raises(SetupError, match="there is no worker 'nobody'"):
            await run("nobody")
        await stack.worker("prefill").close()
        await eventually(lambda: len(stack.router.model.dispatcher.workers) == 1)
        last, asked = stack.worker("decode").worker_id, watch(stack.worker("decode"))
        with pytest.raises(SetupError, match=r"only ready worker.*pass --force"):
            await run(last)
        await run(last, force=True)
        await eventually(lambda: asked == [last])
