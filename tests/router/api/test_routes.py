"""The API through the official client, on a router and sim workers."""

import asyncio
import json

import pytest

from tests.support.stack import MODEL, Stack
from tests.support.waiting import eventually
from tests.support.word_model import ids_of
from tests.support.workers import BLOCK_TOKENS, random_prompt, worker_spec
from worker.engines.sim.settings import SimSettings
from worker.settings import Batching

HELLO = [{"role": "user", "content": "good day"}]


def specs(folder, *roles, **timing):
    return [worker_spec(folder, role, sim=SimSettings(**{"step_ms": 1} | timing)) for role in roles]


@pytest.fixture
async def stack(word_model):
    async with Stack(*specs(word_model, "prefill", "decode"), split="always") as stack:
        yield stack


async def chat(stack, messages=HELLO, **options):
    options = {"max_tokens": 10, "temperature": 0} | options
    return await stack.client.chat.completions.create(model=MODEL, messages=messages, **options)


async def test_a_streamed_chat_reply_agrees_with_the_whole_one(stack):
    whole = await chat(stack)
    *chunks, last = [
        each
        async for each in await chat(stack, stream=True, stream_options={"include_usage": True})
    ]
    assert len(whole.choices[0].message.content.split()) == 10
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].delta.role for c in chunks[:2]] == ["assistant", None]
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (4, 14)
    assert chunks[-1].baton["transferred_tokens"] == 4


async def test_a_streamed_completion_agrees_with_the_whole_one(stack):
    whole = await stack.complete("a good book")
    chunks = [each async for each in await stack.complete(ids_of("a good book"), stream=True)]
    assert "".join(each.choices[0].text for each in chunks) == whole.choices[0].text
    assert whole.choices[0].text.startswith(" ")


async def test_a_stream_is_well_formed_and_has_no_trace_unless_asked(stack):
    body = {"prompt": "a", "max_tokens": 3, "stream": True}
    async with stack.http.post("/v1/completions", json=body) as response:
        *events, done, rest = (await response.text()).split("\n\n")
    assert response.content_type == "text/event-stream"
    assert (done, rest) == ("data: [DONE]", "")
    assert not any("baton" in json.loads(each.removeprefix("data: ")) for each in events)


async def test_the_trace_names_both_workers_and_the_transport(stack):
    trace = (await stack.greedy(random_prompt(40))).trace
    assert trace["prefill_worker"] == stack.worker("prefill").worker_id
    assert trace["decode_worker"] == stack.worker("decode").worker_id
    assert (trace["transport"], trace["transferred_tokens"], trace["migrations"]) == ("nixl", 40, 0)
    assert min(trace["queue_ms"], trace["prefill_ms"], trace["transfer_ms"]) > 0


async def test_cached_tokens_counts_skipped_work_and_never_transferred_kv(stack):
    prompt = random_prompt(2 * BLOCK_TOKENS + 3)
    cold, warm = await stack.greedy(prompt), await stack.greedy(prompt)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 2 * BLOCK_TOKENS)
    assert warm.trace["transferred_tokens"] == 3


async def test_split_never_gives_the_same_text_on_one_worker(stack, word_model):
    prompt = random_prompt(40)
    async with Stack(*specs(word_model, "prefill", "decode"), split="never") as unsplit:
        local = await unsplit.greedy(prompt)
    assert (local.trace["prefill_worker"], local.trace["transport"]) == (None, None)
    assert local.tokens == (await stack.greedy(prompt)).tokens


async def test_a_stop_string_across_tokens_ends_the_reply_and_the_work(stack):
    text = (await stack.complete("a", 6)).choices[0].text
    stop = text[text.index(" ", 1) - 1 :][:6]
    reply = await stack.complete("a", 4000, stop=[stop])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text.split(stop)[0], "stop")
    assert reply.usage.completion_tokens <= 4
    await stack.wait_until_idle()


async def test_min_tokens_puts_off_stop_tokens_and_stop_strings(stack):
    first = (await stack.greedy([6], 1)).tokens
    stopped = await stack.complete([6], extra_body={"stop_token_ids": first})
    assert (stopped.choices[0].text, stopped.usage.completion_tokens) == ("", 1)
    longer = await stack.complete([6], extra_body={"stop_token_ids": first, "min_tokens": 8})
    assert len(longer.choices[0].text.split()) == 8
    spaced = await stack.complete([6], stop=" ", extra_body={"min_tokens": 3})
    assert len(spaced.choices[0].text.split()) == 3


async def test_a_seed_repeats_a_sampled_reply(stack):
    replies = [
        await stack.complete("a", 20, temperature=1, seed=s) for s in (-5, -5, 6, None, None)
    ]
    texts = [each.choices[0].text for each in replies]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


async def test_a_chat_reply_with_no_limit_fills_the_context(word_model):
    async with Stack(worker_spec(word_model, "decode", max_context_tokens=50)) as stack:
        assert (await chat(stack, max_tokens=None)).usage.total_tokens == 50


async def test_text_parts_nulls_and_unknown_fields_change_nothing(stack):
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("good", "day")]}]
    extras = {"n": 1, "tools": None, "frequency_penalty": 0, "user": "u", "ticket": "x", "stop": ""}
    assert (await chat(stack, parts, extra_body=extras)).choices == (await chat(stack)).choices


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("stage", ["prefill", "decode"])
async def test_a_disconnect_stops_the_work(word_model, stage, stream):
    # Either stage would outlast the test's patience.
    timing = {"step_ms": 100, "prefill_tokens_per_s": 30 if stage == "prefill" else 1e9}
    prompt = random_prompt(2500 if stage == "prefill" else 20)
    # A step that has begun runs to its end, so the steps are kept short.
    fields = {"sim": SimSettings(**timing), "batching": Batching(step_tokens=8, max_sequences=4)}
    workers = [worker_spec(word_model, role, **fields) for role in ("prefill", "decode")]
    async with Stack(*workers, split="always") as stack:
        body = {"prompt": prompt, "max_tokens": 1500, "stream": stream}

        async def read_all():
            async with stack.http.post("/v1/completions", json=body) as response:
                await response.read()

        request = asyncio.create_task(read_all())
        await eventually(lambda: stack.load(stage).active_requests)
        request.cancel()
        await stack.wait_until_idle()


async def test_models_and_cluster_describe_what_runs(stack):
    assert [model.id async for model in stack.client.models.list()] == [MODEL]
    await stack.greedy(random_prompt(40), 2)
    await stack.wait_until_idle()
    decode, prefill = (await (await stack.http.get("/v1/cluster")).json())["workers"]
    assert (prefill["role"], prefill["state"], prefill["total_blocks"]) == ("prefill", "ready", 512)
    assert (prefill["computed_prompt_tokens"], decode["computed_prompt_tokens"]) == (40, 0)
    assert (decode["cached_blocks"], decode["used_blocks"], prefill["leases"]) == (2, 0, 0)
