"""Token ids go only to workers that have the router's tokeniser, whichever is replaced first."""

import dataclasses
import json
import logging

import openai
import pytest
from rich.console import Console

from cluster.tools.status.view import draw
from protocol.model import ModelSource
from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.word_model import save_weightless_model
from tests.support.workers import start_worker, worker_spec


def swap_two_tokens(folder):
    path = folder / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["sun"], vocabulary["day"] = vocabulary["day"], vocabulary["sun"]
    path.write_text(json.dumps(content))
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Revisions `a` and `b` of a model have one tokeniser, and revision `c` has another."""
    for revision in "abc":
        save_weightless_model(tmp_path / revision)
    swap_two_tokens(tmp_path / "c")

    def download(_name, revision, **_):
        if not (tmp_path / revision).exists():
            raise OSError("the hub is out of reach")
        return tmp_path / revision

    monkeypatch.setattr("protocol.model.snapshot_download", download)

    def spec_at(revision):
        spec = worker_spec(tmp_path / revision, "decode")
        engine = dataclasses.replace(spec.engine, model=ModelSource("org/model", revision))
        return dataclasses.replace(spec, engine=engine)

    return spec_at


async def join(stack, worker, *, is_released=False):
    if is_released:
        # All that a worker of the first release announces.
        for field, _ in worker.worker.hello.ListFields():
            if field.number > 13:
                worker.worker.hello.ClearField(field.name)
    stack.workers.append(worker)
    stack.router.model.connections.connect([worker.address])
    await eventually(lambda: worker.worker_id in stack.router.model.dispatcher.workers)


async def remove_first_worker(stack):
    first = stack.workers.pop(0)
    await first.close()
    await eventually(lambda: first.worker_id not in stack.router.model.dispatcher.workers)


async def get(stack, path):
    async with stack.http.get(path) as response:
        return response.status, await response.json()


async def assert_is_refused(stack, worker):
    with pytest.raises(openai.InternalServerError, match="tokeniser") as refusal:
        await stack.complete("good day")
    assert (refusal.value.status_code, refusal.value.code) == (503, "not_ready")
    assert worker.worker.load().computed_prompt_tokens == 0


@pytest.mark.parametrize("in_place", [False, True])
async def test_a_worker_with_another_tokeniser_gets_no_request(tmp_path, in_place, caplog):
    ours = save_weightless_model(tmp_path / "ours")
    async with Stack(worker_spec(ours, "decode"), policy="round_robin") as stack:
        theirs = swap_two_tokens(ours if in_place else save_weightless_model(tmp_path / "theirs"))
        other = await stack.add_worker(worker_spec(theirs, "decode"))
        served_by = {(await stack.greedy("good day")).trace["decode_worker"] for _ in range(4)}
        assert served_by == {stack.workers[0].worker_id}
        assert await get(stack, "/ready") == (200, {"status": "ready", "workers": 1})

        await remove_first_worker(stack)
        await assert_is_refused(stack, other)
        status, body = await get(stack, "/ready")
        assert (status, "tokeniser" in body["error"]["message"]) == (503, True)
        _, cluster = await get(stack, "/v1/cluster")
        (worker,), (pool,) = cluster["workers"], cluster["pools"]
        assert (worker["state"], "tokeniser" in worker["problem"]) == ("incompatible", True)
        assert (pool["state"], pool["ready_workers"]) == ("down", 0)
        _, activity = await get(stack, "/v1/cluster/activity")
        with (console := Console(width=500)).capture() as status:
            console.print(draw(cluster | {"activity": activity}))
        assert f"! {other.worker_id} gets no requests" in status.get()
        await eventually(lambda: "no worker can take requests" in caplog.text)
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert len([each for each in warnings if other.worker_id in each]) == 1


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(("revision", "is_served"), [("a", True), ("b", True), ("c", False)])
async def test_another_revision_serves_if_its_tokeniser_is_the_same(
    hub, revision, is_served, is_released
):
    async with Stack(hub("a")) as stack:
        await remove_first_worker(stack)
        await join(stack, worker := await start_worker(hub(revision)), is_released=is_released)
        if is_served:
            assert (await stack.greedy("good day")).trace["decode_worker"] == worker.worker_id
        else:
            await assert_is_refused(stack, worker)


async def test_a_released_worker_whose_tokeniser_cannot_be_read_gets_no_request(hub, tmp_path):
    async with Stack(hub("a")) as stack:
        await remove_first_worker(stack)
        worker = await start_worker(hub("b"))
        (tmp_path / "b").rename(tmp_path / "gone")
        await join(stack, worker, is_released=True)
        await assert_is_refused(stack, worker)
