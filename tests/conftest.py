import gc

import pytest

from tests.support.isolation import pytest_pyfunc_call  # noqa: F401 (a hook)
from tests.support.needs import pytest_itemcollected, pytest_runtest_protocol  # noqa: F401 (hooks)
from tests.support.word_model import save_weightless_model
from tests.support.workers import WorkerClient, start_worker


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports torch, transformers and Ray, whose objects every full GC would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def word_model(tmp_path_factory):
    return save_weightless_model(tmp_path_factory.mktemp("word-model"))


@pytest.fixture
async def connect():
    """Starts a worker from its spec and returns a client of it. Both end with the test."""
    clients = []

    async def start(spec):
        clients.append(WorkerClient(await start_worker(spec)))
        return clients[-1]

    yield start
    for client in clients:
        await client.close()
        await client.server.close()
