from functools import partial

import pytest

from tests.support.waiting import eventually
from tests.support.workers import worker_spec
from tests.trtllm_standin import VARIANTS, installed
from tests.worker.engines.trtllm.helpers import executor_of
from worker.engines.trtllm import runtime, shared_runtime, unread_kv


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(shared_runtime, "LAST_COPY_S", 0)
    for module in (runtime, shared_runtime):
        monkeypatch.setattr(module, "POLL_INTERVAL_S", 0.005)
    monkeypatch.setattr(unread_kv, "ASK_INTERVAL_S", 0.01)


@pytest.fixture(params=VARIANTS)
def line(request):
    """The stand-in for each release line in turn."""
    with installed(request.param):
        yield request.param


@pytest.fixture
def spec_for(word_model, line):
    return partial(worker_spec, word_model, engine="trtllm")


@pytest.fixture
async def start(connect, word_model, line):
    """Starts a worker. The test fails if the adapter does what would harm the real library."""
    executors = []

    async def start_worker(role, model=word_model, **options):
        worker = await connect(worker_spec(model, role, "trtllm", **options))
        await eventually(lambda: worker.frames)
        executors.append(executor_of(worker))
        return worker

    yield start_worker
    assert [misuse for executor in executors for misuse in executor.misuses] == []


@pytest.fixture
async def prefill(start):
    return await start("prefill")


@pytest.fixture
async def decode(start):
    return await start("decode")
