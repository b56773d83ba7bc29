"""Workers on the real library. It takes most of a minute to load, so tests share what it loaded."""

import asyncio
import dataclasses
import json
import os
import threading
from importlib.util import find_spec
from unittest import mock

import pytest
import pytest_asyncio
import torch
from safetensors.torch import save_file

from tests.support.tiny_models import save_byte_tokenizer, save_tiny_model
from tests.support.workers import WorkerClient, start_worker, worker_spec
from worker.engines.external.grammars import GrammarChecker
from worker.engines.vllm import engine
from worker.engines.vllm.hand_off_state import prefill_request_id
from worker.engines.vllm.library import VllmLibrary
from worker.engines.vllm.runtime import VllmRuntime

NEEDS_VLLM = [
    pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed"),
    pytest.mark.slow,
    pytest.mark.timeout(900),
]
ROLES = ("prefill", "decode")
HIDDEN_SIZE = 256


def save_model(folder, family, **config):
    """Heads as wide as vLLM's attention kernels are built for."""
    shape = {"hidden_size": HIDDEN_SIZE, "intermediate_size": 512, "head_dim": 64}
    save_byte_tokenizer(save_tiny_model(folder, family, **shape | config))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    return folder


def save_adapter(folder, rank=8):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": 0.2
        * torch.randn(shape, generator=generator)
        for layer in range(2)
        for half, shape in (("A", (rank, HIDDEN_SIZE)), ("B", (HIDDEN_SIZE, rank)))
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def real_spec(folder, role, pool=None, dtype="float32"):
    # Otherwise Triton's attention rounds float32 to TF32, and near-ties fall either way.
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    pool = {"cuda_graphs": False} | (pool or {})
    return worker_spec(folder, role, "vllm", pool=pool, dtype=dtype)


def _registering_metrics_in_turn():
    """Each AsyncLLM replaces the process's Prometheus metrics, which two cannot do at once."""
    from vllm.v1.engine import async_llm

    lock, manager = threading.Lock(), async_llm.StatLoggerManager

    def in_turn(**arguments):
        with lock:
            return manager(**arguments)

    return mock.patch.object(async_llm, "StatLoggerManager", in_turn)


class SharedLibrary:
    """A subclass has a class fixture `specs`, which gives a worker's spec for each role.

    Every test gets new workers and engines, over libraries whose caches have been emptied.
    """

    @pytest_asyncio.fixture(scope="class", loop_scope="module")
    async def runtimes(self, specs):
        VllmLibrary.load()
        loading = [
            asyncio.to_thread(VllmRuntime, specs[role].engine, specs[role].transfer, "127.0.0.1")
            for role in ROLES
        ]
        with _registering_metrics_in_turn():
            runtimes = dict(zip(ROLES, await asyncio.gather(*loading), strict=True))
        yield runtimes
        await asyncio.gather(*(asyncio.to_thread(each.shutdown) for each in runtimes.values()))

    @pytest.fixture
    def spec_for(self, specs):
        def spec_of(role, transfer=None):
            settings = type(specs[role].transfer)(**transfer or {})
            return dataclasses.replace(specs[role], transfer=settings)

        return spec_of

    @pytest_asyncio.fixture(loop_scope="module")
    async def connect(self, runtimes, monkeypatch):
        clients = []
        monkeypatch.setattr(engine, "VllmRuntime", lambda spec, *_: runtimes[spec.pool.role])

        async def start(spec):
            runtime = runtimes[spec.engine.pool.role]
            monkeypatch.setattr(runtime, "shutdown", lambda: None)
            runtime.grammars = GrammarChecker.open(spec.engine.model)
            clients.append(WorkerClient(await start_worker(spec)))
            clients[-1].runtime = runtime
            return clients[-1]

        yield start
        for client in clients:
            # A test that closes a prefill worker leaves the blocks that it had leased.
            still_held = [*client.server.engine._held._holds]
            await client.close()
            await client.server.close()
            await client.runtime.free_kv([prefill_request_id(each) for each in still_held])
        for runtime in runtimes.values():
            # vLLM refuses this for as long as any block is in use.
            async with asyncio.timeout(10):
                while not await runtime._llm.reset_prefix_cache():  # noqa: ASYNC110
                    await asyncio.sleep(0.1)

    @pytest_asyncio.fixture(loop_scope="module")
    async def prefill(self, connect, spec_for):
        return await connect(spec_for("prefill"))

    @pytest_asyncio.fixture(loop_scope="module")
    async def decode(self, connect, spec_for):
        return await connect(spec_for("decode"))
