"""LoRA adapters through the router and split workers, against PEFT."""

import asyncio
import dataclasses
import json
import math
import shutil
from functools import cache

import openai
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from protocol.model import ModelSource
from tests.support.models_stack import ModelsStack
from tests.support.stack import MODEL, Stack
from tests.support.tiny_models import reference_tokens, save_tiny_model
from tests.support.waiting import eventually
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt, worker_spec
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    ON_GPU,
    make_spec,
    one_line_error,
    relative_error,
)
from worker.engines.adapter_files import find_adapters
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.sizing import check_fit
from worker.engines.paged.runner import Chunk

DEVICE = {"gpus": 0.2, "dtype": "float32"} if ON_GPU else {}
CONFIGS = {
    "sql": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    "law": {"r": 16, "target_modules": "all-linear", "use_rslora": True, "lora_alpha": 3},
    "med": {
        "r": 2,
        "target_modules": ["k_proj", "up_proj", "down_proj"],
        "rank_pattern": {"up_proj": 9},
        "alpha_pattern": {"layers.1.mlp.down_proj": 1},
    },
}
PROMPT = tuple(random_prompt(40))


def save_adapter(folder, base, **config):
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**config))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_word_tokenizer(save_tiny_model(tmp_path_factory.mktemp("base"), "qwen2"))


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, model):
    return {n: save_adapter(tmp_path_factory.mktemp(n), model, **c) for n, c in CONFIGS.items()}


@cache
def peft_model(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)


@cache
def peft_tokens(base, adapter):
    output = peft_model(base, adapter).generate(
        torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, eos_token_id=None
    )
    return output[0, len(PROMPT) :].tolist()


def place_adapter(runner, name, slot):
    bank = runner.adapters
    [adapter] = [each for each in bank.adapters.adapters.values() if each.files.name == name]
    bank.place(bank.read(adapter), slot)


def stack_of(model, *roles, split="always", **pool):
    specs = [worker_spec(model, role, "builtin", pool=pool, **DEVICE) for role in roles]
    return Stack(*specs, split=split)


async def ask(stack, name, prompt=PROMPT):
    reply = await stack.client.completions.create(
        model=name, prompt=prompt, max_tokens=30, temperature=0, extra_body={"ignore_eos": True}
    )
    return ids_of(reply.choices[0].text), reply


async def test_three_adapters_and_the_base_in_one_batch_each_match_peft(
    model, adapters, monkeypatch
):
    expected = {name: peft_tokens(model, folder) for name, folder in adapters.items()}
    expected[MODEL] = reference_tokens(model, PROMPT, 30)
    assert len({tuple(each) for each in expected.values()}) == 4
    launch, batches = BuiltinRunner.launch, []

    def record(self, chunks):
        batches.append({chunk.adapter_slot for chunk in chunks})
        return launch(self, chunks)

    monkeypatch.setattr(BuiltinRunner, "launch", record)
    async with stack_of(model, "prefill", "decode", adapters=adapters) as stack:
        assert {each.id async for each in stack.client.models.list()} == set(expected)
        # The second time each finds its own KV in the cache, and no other's.
        for cached_tokens in (0, 32):
            replies = await asyncio.gather(*(ask(stack, name) for name in expected))
            assert [tokens for tokens, _ in replies] == list(expected.values())
            for _, reply in replies:
                assert reply.usage.prompt_tokens_details.cached_tokens == cached_tokens
        assert stack.load("decode").computed_prompt_tokens == 0
        assert {-1, 0, 1, 2} in batches
        with pytest.raises(openai.NotFoundError, match="poetry"):
            await ask(stack, "poetry")
        await stack.wait_until_idle()


async def test_more_adapters_than_slots_take_turns(model, adapters):
    async with stack_of(model, "prefill", "decode", adapters=adapters, max_loaded_adapters=1) as s:
        names = [*adapters] * 2
        replies = await asyncio.gather(*(ask(s, name) for name in names))
        assert [tokens for tokens, _ in replies] == [peft_tokens(model, adapters[n]) for n in names]
        assert len(s.load("decode").loaded_adapters) == 1
        await s.wait_until_idle()


async def test_a_request_goes_to_the_worker_that_has_its_adapter(model, adapters):
    async with stack_of(model, *["decode"] * 3, split="never", adapters=adapters) as stack:
        replies = [await ask(stack, "sql", random_prompt(5, seed)) for seed in range(6)]
        assert len({reply.baton["decode_worker"] for _, reply in replies}) == 1


async def test_an_adapter_that_cannot_be_loaded_fails_its_requests_alone(model, adapters, tmp_path):
    path = shutil.copytree(adapters["sql"], tmp_path / "bad") / "adapter_model.safetensors"
    save_file({name: each * math.nan for name, each in load_file(path).items()}, path)
    async with stack_of(model, "decode", adapters=adapters | {"bad": str(path.parent)}) as stack:
        with pytest.raises(openai.APIStatusError):
            await ask(stack, "bad")
        assert (await ask(stack, "sql"))[0] == peft_tokens(model, adapters["sql"])
        await stack.wait_until_idle()


def test_an_adapter_on_products_in_fp8(model, adapters):
    spec = make_spec(model, quantization="fp8", pool={"adapters": adapters}, gpus=0.2 * ON_GPU)
    runner = BuiltinRunner(spec)
    place_adapter(runner, "law", 1)
    chunks = [Chunk(PROMPT, 0, [*range(n, 40, 2)], GREEDY, adapter_slot=1 - n) for n in (0, 1)]
    adapted, base = runner.logits(chunks)
    expected = peft_model(model, adapters["law"])(torch.tensor([PROMPT])).logits[0, -1].detach()
    assert relative_error(adapted, expected) < 0.25 < 0.5 < relative_error(base, expected)


@pytest.mark.parametrize(
    ("shape", "config", "cause"),
    [
        ({"intermediate_size": 64}, CONFIGS["law"], "x is for another base model"),
        ({"num_hidden_layers": 3}, CONFIGS["sql"], "x is for another base model"),
        ({}, {"r": 65}, r"x has rank 65, which is above max_adapter_rank \(64\)"),
        ({}, {"use_dora": True}, "x has use_dora"),
        ({}, {"target_modules": ["embed_tokens"]}, "x has '.*embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_run_is_refused_by_name(model, tmp_path, shape, config, cause):
    base = save_tiny_model(tmp_path / "base", "qwen2", **shape)
    pool = {"adapters": {"x": save_adapter(tmp_path / "x", base, **config)}}
    with one_line_error(f"adapters.{cause}"):
        check_fit(make_spec(model, pool=pool), 1 << 40)


def test_hub_ids_tell_base_models_of_one_shape_apart(tmp_path):
    spec = make_spec(tmp_path, pool={"adapters": {"x": str(tmp_path)}})
    spec = dataclasses.replace(spec, model=ModelSource("nvidia/Llama-3.1-8B-Instruct-FP8", "abc"))

    def find(base):
        config = {"r": 8, "base_model_name_or_path": base}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        return find_adapters(spec)

    for base in ("unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit", "/data/base", None):
        assert find(base)[0].rank == 8
    with one_line_error(r"adapters\.x was trained for 'meta-llama/Llama-3\.1-8B'"):
        find("meta-llama/Llama-3.1-8B")


async def test_a_request_for_an_adapter_wakes_its_model(model, adapters):
    pool = {"min_replicas": 0, "max_replicas": 1, "kv_cache_tokens": 256, "adapters": adapters}
    chat = {"model": str(model), "engine": "builtin", "pools": {"decode": pool}}
    async with ModelsStack({"models": {"chat": chat}}, without_workers=["chat"]) as stack:
        dispatcher = stack.router.model.dispatcher
        dispatcher.waking.may_wake = True
        waiting = asyncio.create_task(ask(stack, "sql"))
        await eventually(lambda: dispatcher.waiting_requests)
        await stack.add_worker(stack.blueprint.pools[0])
        assert (await waiting)[0] == peft_tokens(model, adapters["sql"])
