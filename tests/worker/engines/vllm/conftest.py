from functools import partial

import pytest

from tests.support.workers import worker_spec
from tests.worker.engines.vllm.fake import FakeLlm, fake_library
from worker.engines.vllm.definition import VllmDefinition
from worker.engines.vllm.library import VllmLibrary


@pytest.fixture
def install(monkeypatch):
    """Puts a fake in the library's place."""

    def install_fake(llm_class=FakeLlm):
        library = fake_library(llm_class)
        monkeypatch.setattr(VllmLibrary, "load", lambda: library)
        monkeypatch.setattr(VllmDefinition, "is_installed", lambda _: True)

    return install_fake


@pytest.fixture
def spec_for(word_model, install):
    install()
    return partial(worker_spec, word_model, engine="vllm")


@pytest.fixture
async def prefill(connect, spec_for):
    # Longer than any test waits, so that expiry cannot hide a lease that was never released.
    return await connect(spec_for("prefill", transfer={"lease_s": 3600}))


@pytest.fixture
async def decode(connect, spec_for):
    return await connect(spec_for("decode"))
