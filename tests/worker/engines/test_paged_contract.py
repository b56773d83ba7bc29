from functools import partial

import pytest

from tests.support.tiny_models import save_tiny_model
from tests.support.workers import worker_spec
from tests.worker.engines.contract import EngineContract


class TestSim(EngineContract):
    @pytest.fixture
    def spec_for(self, word_model):
        return partial(worker_spec, word_model, engine="sim")


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama")


class TestBuiltin(EngineContract):
    @pytest.fixture
    def spec_for(self, tiny_llama):
        return partial(worker_spec, tiny_llama, engine="builtin")
