"""The adapter on vLLM itself. These tests need a GPU."""

import asyncio
import json
import os
import random
import re
from pathlib import Path
from unittest import mock

import msgspec
import psutil
import pytest
import torch

from kvtransfer.exchange import parse_ticket
from protocol import worker_pb2 as pb
from protocol.model import load_tokenizer
from tests.support import tiny_models
from tests.support.tiny_models import reference_logits, reference_tokens
from tests.support.waiting import eventually
from tests.support.workers import WorkerClient, hand_off, make_order, random_prompt, start_worker
from tests.worker.engines.contract import EngineContract
from tests.worker.engines.vllm import recording
from tests.worker.engines.vllm.real import (
    NEEDS_VLLM,
    ROLES,
    SharedLibrary,
    real_spec,
    save_adapter,
    save_model,
)
from worker.engines.adapter_files import AdapterFiles
from worker.settings import SpeculationSettings

pytestmark = [*NEEDS_VLLM, pytest.mark.asyncio(loop_scope="module")]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "colour": {"enum": ["red", "green"]}},
    "required": ["ok", "colour"],
    "additionalProperties": False,
}


def folder_of(specs):
    return specs["decode"].engine.model.folder()


async def split(prefill, decode, prompt, fields, **sampling):
    """Like `hand_off`, with more of the order's fields."""
    order = make_order(prompt, prefill_only=True, **sampling)
    order.MergeFrom(fields)
    first = await prefill.run(order)
    order = make_order(prompt, first.tokens, ticket=first.ending.ticket, **sampling)
    order.MergeFrom(fields)
    rest = await decode.run(order)
    assert rest.starts[0].transferred_tokens, rest
    return first.tokens + rest.tokens


async def read_from_nowhere(prefill, decode, prompt):
    """The lease holds, but vLLM's own handshake with the holder fails."""
    first = await prefill.run(make_order(prompt, prefill_only=True))
    ticket = parse_ticket(first.ending.ticket)
    state = msgspec.msgpack.decode(ticket.engine_state)
    ticket.engine_state = msgspec.msgpack.encode(state | {"remote_engine_id": "another"})
    rest = await decode.run(make_order(prompt, first.tokens, ticket=ticket.SerializeToString()))
    assert rest.starts[0].transfer_failed
    await prefill.wait_until_idle()
    await decode.wait_until_idle()
    return first.tokens + rest.tokens


class TestContract(SharedLibrary, EngineContract):
    @pytest.fixture(scope="class")
    def specs(self, tmp_path_factory):
        folder = save_model(tmp_path_factory.mktemp("llama"), "llama")
        return {role: real_spec(folder, role) for role in ROLES}

    async def test_log_probabilities_are_those_of_transformers(self, prefill, decode, specs):
        prompt = random_prompt(20)
        first, rest = await hand_off(prefill, decode, prompt, top_logprobs=3, prompt_logprobs=True)
        tokens = prompt + first.tokens + rest.tokens
        expected = torch.log_softmax(reference_logits(folder_of(specs), tokens), -1)
        scored = [*first.starts[0].prompt_logprobs, *first.logprobs, *rest.logprobs]
        for row, token, each in zip(expected[:-1], tokens[1:], scored, strict=True):
            assert each.logprob == pytest.approx(row[token].item(), abs=1e-2)
            assert each.top_logprobs == pytest.approx(row.topk(3).values.tolist(), abs=1e-2)

    async def test_sampling_options_are_applied(self, decode):
        prompt = random_prompt(20)
        greedy = (await decode.run(make_order(prompt, max_tokens=80))).tokens
        biased = await decode.run(make_order(prompt, logit_bias={77: 100}))
        assert biased.tokens == [77] * 12
        narrowed = await decode.run(make_order(prompt, temperature=1, min_p=1))
        assert narrowed.tokens == greedy[:12]
        penalised = await decode.run(make_order(prompt, max_tokens=80, frequency_penalty=2))
        assert len(set(penalised.tokens)) > len(set(greedy))
        too_hot = await decode.run(make_order(prompt, temperature=3))
        assert too_hot.ending.reason == pb.Ending.REJECTED

    async def test_penalties_count_the_tokens_of_an_earlier_worker(self, prefill, decode):
        prompt, sampling = random_prompt(20), {"max_tokens": 80, "frequency_penalty": -0.5}
        whole = (await prefill.run(make_order(prompt, **sampling))).tokens
        assert await split(prefill, decode, prompt, pb.WorkOrder(), **sampling) == whole
        # With this penalty, a worker that forgot the reply so far would repeat some of it.
        sampling = {"max_tokens": 80, "presence_penalty": 2, "frequency_penalty": 2}
        whole = (await prefill.run(make_order(prompt, **sampling))).tokens
        assert (await decode.run(make_order(prompt, whole[:40], **sampling))).tokens == whole[40:]

    @pytest.mark.parametrize(
        ("grammar", "pattern"),
        [
            ({"regex": "(yes|no) [0-9]{4}"}, r"(yes|no) \d{4}"),
            ({"lark": 'start: "a" ("b" | "c") "dd"'}, "a[bc]dd"),
            ({"json_schema": json.dumps(SCHEMA)}, r'{"ok": (true|false), "colour": "(red|green)"}'),
        ],
    )
    async def test_a_grammar_holds_across_a_hand_off_and_a_resumption(
        self, prefill, decode, specs, grammar, pattern
    ):
        prompt, fields = random_prompt(20), pb.WorkOrder(grammar=grammar)
        sampling = {"max_tokens": 80, "stop_token_ids": [2]}
        tokens = await split(prefill, decode, prompt, fields, **sampling)
        assert re.fullmatch(pattern, load_tokenizer(folder_of(specs)).decode(tokens))
        assert tokens[-1] == 2
        for so_far, expected in ((tokens[:2], tokens[2:]), ([tokens[0], 4], [])):
            order = make_order(prompt, so_far, **sampling)
            order.MergeFrom(fields)
            assert (await prefill.run(order)).tokens == expected

    async def test_a_read_that_fails_is_a_cache_miss(self, prefill, decode, specs):
        prompt = random_prompt(70)
        tokens = await read_from_nowhere(prefill, decode, prompt)
        assert tokens == reference_tokens(folder_of(specs), prompt, 12)

    async def test_a_reader_takes_only_what_it_lacks(self, prefill, decode, specs):
        prompt = random_prompt(90)
        for length, cached_tokens in ((48, 0), (90, 48), (80, 79)):
            first, rest = await hand_off(prefill, decode, prompt[:length])
            assert rest.starts[0].cached_tokens >= cached_tokens
            expected = reference_tokens(folder_of(specs), prompt[:length], 12)
            assert first.tokens + rest.tokens == expected
            await prefill.wait_until_idle()

    async def test_cancellations_at_random_stages_leave_no_block_held(self, prefill, decode):
        rng = random.Random(0)

        async def cancel_one(seed):
            prompt = random_prompt(rng.randrange(5, 200), seed)
            first = prefill.start(make_order(prompt, prefill_only=True))
            if stage := rng.randrange(3):
                await eventually(lambda: first.ending)
            if stage == 2:
                ticket = first.ending.ticket
                rest = decode.start(make_order(prompt, first.tokens, ticket=ticket, max_tokens=50))
            await asyncio.sleep(rng.random() * 0.03)
            prefill.send(pb.Command(cancel=first.order_id))
            if stage == 2:
                decode.send(pb.Command(cancel=rest.order_id))

        for start in range(0, 200, 5):
            await asyncio.gather(*map(cancel_one, range(start, start + 5)))
        # Well within the lease of 60 s.
        async with asyncio.timeout(10):
            await prefill.wait_until_idle()
            await decode.wait_until_idle()


class TestAdapters(SharedLibrary):
    @pytest.fixture(scope="class")
    def specs(self, tmp_path_factory):
        folder = save_model(tmp_path_factory.mktemp("llama"), "llama")
        pool = {
            "adapters": {recording.ADAPTER: save_adapter(tmp_path_factory.mktemp("adapter"))},
            "kv_cache_tokens": recording.KV_CACHE_TOKENS,
        }
        # As where the recording is replayed, which has other weights.
        with mock.patch.object(AdapterFiles, "id", recording.ADAPTER):
            yield {role: real_spec(folder, role, pool, "float16") for role in ROLES}

    async def test_the_recorded_session(self, connect, spec_for, runtimes, monkeypatch):
        entries = {role: recording.record(monkeypatch, runtimes[role]) for role in ROLES}
        await recording.play(*[await connect(spec_for(role)) for role in ROLES])
        if path := os.environ.get("BATON_RECORD_VLLM"):
            await asyncio.to_thread(Path(path).write_text, json.dumps(entries) + "\n")

    async def test_an_adapter_changes_the_reply_alike_split_and_whole(self, prefill, decode):
        prompt, order = random_prompt(12), make_order(random_prompt(12))
        order.adapter = recording.ADAPTER
        tokens = await split(prefill, decode, prompt, pb.WorkOrder(adapter=recording.ADAPTER))
        assert tokens == (await prefill.run(order)).tokens
        assert tokens != (await prefill.run(make_order(prompt))).tokens


_SLIDING = {"sliding_window": 32}
MODELS = {
    "mistral": (_SLIDING, {}),
    "olmo3": (_SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, {}),
    "qwen3_moe": ({"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}, {}),
    "llama": ({}, {"speculation": SpeculationSettings(method="ngram")}),
}


@pytest.mark.parametrize("family", MODELS, scope="class")
class TestModels(SharedLibrary):
    """A sliding window in every layer, in every other layer, experts, and speculation."""

    @pytest.fixture(scope="class")
    def specs(self, tmp_path_factory, family):
        config, pool = MODELS[family]
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(tiny_models._BY_FAMILY, family, {})
            folder = save_model(tmp_path_factory.mktemp(family), family, **config)
        return {role: real_spec(folder, role, pool) for role in ROLES}

    @pytest.mark.parametrize("length", [7, 32, 100, 333])
    async def test_split_gives_the_greedy_text_of_unsplit(self, prefill, decode, specs, length):
        # It repeats itself, so that there is something to draft from.
        prompt = (random_prompt(length // 2 + 1) * 2)[:length]
        first, rest = await hand_off(prefill, decode, prompt, max_tokens=40)
        assert rest.starts[0].transferred_tokens == length
        whole = await prefill.run(make_order(prompt, max_tokens=40, cache_salt="apart"))
        assert first.tokens + rest.tokens == whole.tokens
        assert whole.tokens == reference_tokens(folder_of(specs), prompt, 40)
        if specs["decode"].engine.pool.speculation and length > 100:
            assert decode.load.drafted_tokens

    async def test_a_read_that_fails_is_a_cache_miss(self, prefill, decode, specs):
        prompt = random_prompt(100)
        tokens = await read_from_nowhere(prefill, decode, prompt)
        assert tokens == reference_tokens(folder_of(specs), prompt, 12)


async def test_a_dead_core_fails_the_health_check_and_leaves_no_process(tmp_path):
    worker = WorkerClient(await start_worker(real_spec(save_model(tmp_path, "llama"), "decode")))
    (core,) = [each for each in psutil.Process().children() if "EngineCor" in each.name()]
    running = worker.start(make_order(random_prompt(20), max_tokens=1000))
    await eventually(lambda: running.tokens)
    core.kill()
    await eventually(lambda: running.ending)
    assert running.ending.reason == pb.Ending.FAILED
    with pytest.raises(RuntimeError, match="vLLM failed"):
        worker.server.engine.check_health()
    await worker.close()
    await worker.server.close()
    assert not core.is_running()
