"""Speculation through the router and split workers: the output is that of no speculation."""

import asyncio

import pytest
from safetensors.torch import load_file, save_file

from protocol.errors import SetupError
from tests.support.stack import Stack
from tests.support.tiny_models import reference_tokens, save_byte_tokenizer, save_tiny_model
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import BLOCK_TOKENS, random_prompt, worker_spec
from tests.worker.engines.builtin.helpers import ON_GPU
from worker.engines.draft_files import draft_spec
from worker.engines.paged.speculation.policy import DraftPolicy
from worker.settings import SpeculationSettings

DEVICE = {"gpus": 0.2, "dtype": "float32"} if ON_GPU else {}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With few tokens, so that it repeats itself now and then."""
    folder = tmp_path_factory.mktemp("target")
    return save_word_tokenizer(save_tiny_model(folder, "llama", vocab_size=12))


@pytest.fixture(scope="module")
def similar_model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("draft"), "llama", vocab_size=12)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"] *= 0.3
    save_file(tensors, folder / "model.safetensors")
    return save_word_tokenizer(folder)


@pytest.fixture(params=["ngram", "draft"])
def specs(request, model, similar_model, monkeypatch):
    # The real policy goes by the clock, and would make what these tests cover a matter of luck.
    monkeypatch.setattr(DraftPolicy, "depth", lambda *_: 3)
    monkeypatch.setattr(DraftPolicy, "record_drafts", lambda *_: None)
    draft = str(similar_model) if request.param == "draft" else None
    speculation = SpeculationSettings(method=request.param, model=draft)

    def specs(decode_workers=1, **pool):
        pool["speculation"] = speculation
        decode = worker_spec(model, "decode", "builtin", pool=pool, **DEVICE)
        return worker_spec(model, "prefill", "builtin", **DEVICE), *[decode] * decode_workers

    return specs


def prompt_of(length, seed=0):
    return [3 + token % 9 for token in random_prompt(length, seed)]


async def test_greedy_output_equals_transformers_with_drafts_right_and_wrong(specs, model):
    async with Stack(*specs(kv_cache_tokens=16 * BLOCK_TOKENS), split="always") as stack:
        prompts = [prompt_of(length) for length in (1, 15, 16, 90)]
        replies = await asyncio.gather(*(stack.greedy(each, 90) for each in prompts))
        assert [each.tokens for each in replies] == [
            reference_tokens(model, p, 90) for p in prompts
        ]
        load = stack.load("decode")
        accepted = sum(each.trace["accepted_draft_tokens"] for each in replies)
        assert 20 < accepted == load.accepted_draft_tokens < load.drafted_tokens
        assert load.preemptions
        metrics = await (await stack.http.get("/metrics")).text()
        assert f'"}} {accepted}.0' in metrics.partition("accepted_draft_tokens_total")[2]
        await stack.wait_until_idle()


async def test_seeded_output_stops_and_options_are_as_without_it(specs):
    cases = [
        {"temperature": 0.7, "seed": 1, "extra_body": {"ignore_eos": True}},
        {"temperature": 1, "top_p": 0.8, "seed": 2, "extra_body": {"min_tokens": 21}},
        {"extra_body": {"stop_token_ids": [3, 4, 5], "min_tokens": 30}},
        {"frequency_penalty": 0.1, "logprobs": 1, "extra_body": {"ignore_eos": True}},
    ]

    async def replies(*workers):
        async with Stack(*workers, split="always") as stack:
            done = await asyncio.gather(*(stack.complete(prompt_of(60), 60, **c) for c in cases))
            await stack.wait_until_idle()
        choices = [each.choices[0] for each in done]
        outputs = [(c.text, c.finish_reason, c.logprobs and c.logprobs.tokens) for c in choices]
        return outputs, [each.baton["accepted_draft_tokens"] for each in done]

    (plain, _), (drafted, accepted) = await replies(specs()[0]), await replies(*specs())
    assert drafted == plain
    assert (all(accepted[:3]), accepted[3]) == (True, 0)


async def test_a_stream_that_migrates_goes_on_with_drafts(specs, model):
    async with Stack(*specs(decode_workers=2), split="always") as stack:
        prompt, chunks = prompt_of(40), []
        options = {"stream": True, "extra_body": {"ignore_eos": True}}
        async for chunk in await stack.complete(prompt, 600, **options):
            chunks.append(chunk)
            if len(chunks) == 3:
                idle, busy = sorted(
                    stack.workers[1:], key=lambda w: w.worker.load().active_requests
                )
                await busy.close()
        tokens = ids_of("".join(each.choices[0].text for each in chunks))
        assert tokens == reference_tokens(model, prompt, 600)
        assert chunks[-1].baton["migrations"] == 1
        assert idle.worker.load().accepted_draft_tokens


async def test_a_stream_that_fills_the_pool_goes_on_with_no_room_for_drafts(specs, model):
    async with Stack(specs(kv_cache_tokens=4 * BLOCK_TOKENS)[1]) as stack:
        for length in range(40, 48):
            reply = await stack.greedy(prompt_of(length), 64 - length)
            assert reply.tokens == reference_tokens(model, prompt_of(length), 64 - length)


async def test_the_real_policy_keeps_the_output(model):
    pool = {"speculation": SpeculationSettings(method="ngram")}
    async with Stack(worker_spec(model, "decode", "builtin", pool=pool, **DEVICE)) as stack:
        reply = await stack.greedy(prompt_of(200), 100)
        assert reply.tokens == reference_tokens(model, prompt_of(200), 100)
        assert stack.load("decode").drafted_tokens


def test_a_draft_model_with_another_vocabulary_is_refused_by_name(model, tmp_path):
    other = str(save_byte_tokenizer(save_tiny_model(tmp_path, "llama", vocab_size=12)))
    pool = {"speculation": SpeculationSettings(method="draft", model=other)}
    with pytest.raises(SetupError, match=f"speculation.model: {other} has another vocabulary"):
        draft_spec(worker_spec(model, "decode", "builtin", pool=pool).engine)
