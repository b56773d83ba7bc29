"""Adapters that are added, changed and removed while workers run."""

import asyncio
import math
import shutil

import openai
import pytest
from safetensors.torch import load_file, save_file

from protocol.errors import SetupError
from tests.support.stack import MODEL
from tests.support.tiny_models import reference_tokens
from tests.support.waiting import eventually
from tests.worker.engines.builtin.helpers import ON_GPU
from tests.worker.engines.builtin.test_adapters import (  # noqa: F401 (fixtures)
    PROMPT,
    adapters,
    ask,
    model,
    peft_tokens,
    stack_of,
)
from worker.engines.adapter_files import pin_source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


async def serve(stack, **sources):
    views = stack.router.model.dispatcher.workers
    for worker in stack.workers:
        await worker.adapters.update(sources)
    await eventually(lambda: all(views[w.worker_id].hello == w.worker.hello for w in stack.workers))


async def tokens_and_cached(stack, name):
    tokens, reply = await ask(stack, name)
    return tokens, reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("enable_lora", [True] if ON_GPU else [False, True])
async def test_adapters_come_and_go_and_other_caches_stay(model, adapters, enable_lora):  # noqa: F811
    expected = {name: peft_tokens(model, folder) for name, folder in adapters.items()}
    expected[MODEL] = reference_tokens(model, PROMPT, 30)
    async with stack_of(model, "prefill", "decode", enable_lora=enable_lora) as stack:
        await ask(stack, MODEL)
        await serve(stack, sql=adapters["sql"])
        # It runs while the slots grow in number, in rank and in the layers that they cover.
        running = asyncio.create_task(tokens_and_cached(stack, "sql"))
        await eventually(lambda: stack.load("decode").active_requests or running.done())
        await serve(stack, **adapters)
        assert await running == (expected["sql"], 0)
        for name, cached_tokens in {MODEL: 32, "sql": 32, "law": 0, "med": 0}.items():
            assert await tokens_and_cached(stack, name) == (expected[name], cached_tokens)
        await serve(stack, law=adapters["law"])
        with pytest.raises(openai.NotFoundError):
            await ask(stack, "sql")
        await stack.wait_until_idle()


async def test_a_changed_adapter_keeps_its_name_and_none_of_its_kv(model, adapters, tmp_path):  # noqa: F811
    folder = str(shutil.copytree(adapters["sql"], tmp_path / "x"))
    async with stack_of(
        model, "prefill", "decode", enable_lora=ON_GPU, adapters={"x": folder}
    ) as s:
        await ask(s, "x")
        pinned, [old_id] = pin_source(folder, "x"), s.worker("decode").worker.adapter_ids
        shutil.copytree(adapters["law"], folder, dirs_exist_ok=True)
        assert pin_source(folder, "x") != pinned
        await serve(s, x=pin_source(folder, "x"))
        assert await tokens_and_cached(s, "x") == (peft_tokens(model, adapters["law"]), 0)
        # A request that a router had prepared just before the change gets the adapter of that time.
        s.router.model.catalog.adapter = lambda _name: old_id
        assert await tokens_and_cached(s, "x") == (peft_tokens(model, adapters["sql"]), 32)


async def test_a_broken_adapter_is_refused_and_the_running_ones_stay(model, adapters, tmp_path):  # noqa: F811
    path = shutil.copytree(adapters["sql"], tmp_path / "bad") / "adapter_model.safetensors"
    save_file({name: each * math.nan for name, each in load_file(path).items()}, path)
    async with stack_of(model, "decode", enable_lora=ON_GPU, adapters=adapters) as stack:
        with pytest.raises(SetupError, match=r"adapters\.sql: .* holds NaN"):
            await serve(stack, sql=str(path.parent))
        for name in ("sql", "law"):
            assert (await ask(stack, name))[0] == peft_tokens(model, adapters[name])
