import asyncio
from functools import partial
from importlib.util import find_spec

import pytest

from tests.support.word_model import save_word_tokenizer
from tests.support.workers import worker_spec
from tests.worker.engines.contract import EngineContract
from tests.worker.engines.trtllm.helpers import only_1_2, only_1_3
from worker.engines.trtllm.library import Library


class TrtllmContract(EngineContract):
    # The library restarts a seed's stream with each request.
    draws_by_position = False

    async def test_a_seed_decides_a_sampled_reply(self, connect, spec_for):
        """Where the default sampler ignores seeds, this is what the manual says to set."""
        library = await asyncio.to_thread(Library.load)
        spec = spec_for("prefill")
        if not library.applies_seeds:
            spec.engine.pool.engine_args["sampler_type"] = "TRTLLMSampler"
        await super().test_a_seed_decides_a_sampled_reply(await connect(spec), None)


@only_1_2
class TestStandInFor12(TrtllmContract):
    pass


@only_1_3
class TestStandInFor13(TrtllmContract):
    pass


@pytest.mark.skipif(find_spec("tensorrt_llm") is None, reason="TensorRT-LLM is not installed")
@pytest.mark.timeout(1800)
class TestRealLibrary(TrtllmContract):
    block_tokens = 32

    @pytest.fixture
    def spec_for(self, tmp_path):
        from tests.support.tiny_models import save_tiny_model

        # Heads as wide as the library's attention kernels are built for.
        folder = save_tiny_model(tmp_path, "llama", hidden_size=512, intermediate_size=1024)
        save_word_tokenizer(folder)
        spec = partial(worker_spec, folder, engine="trtllm", block_tokens=32, dtype="float16")
        return lambda role, transfer=None: spec(
            role, transfer=transfer, pool={"engine_args": {"guided_decoding_backend": None}}
        )
