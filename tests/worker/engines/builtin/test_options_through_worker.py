"""Each option means the same on one real worker, split over two, preempted and resumed."""

import asyncio

import pytest

from protocol import worker_pb2 as pb
from tests.support.tiny_models import save_byte_tokenizer, save_tiny_model
from tests.support.workers import (
    BLOCK_TOKENS,
    WorkerClient,
    make_order,
    random_prompt,
    start_worker,
    worker_spec,
)

NEW_TOKENS = 48
PROMPT = random_prompt(20)
CLOSING_BRACE = 97
_LETTERS = '{"type": "array", "items": {"type": "string", "minLength": 9}, "minItems": 9}'
OPTIONS = {
    "presence": {"presence_penalty": -3},
    "frequency": {"frequency_penalty": 1, "logit_bias": {40: 9, 41: 9}},
    "repetition": {"repetition_penalty": 0.4},
    "logit_bias": {"logit_bias": {40: 5}},
    "min_p": {"min_p": 0.3},
    "json_object": {"json_object": True, "logit_bias": {CLOSING_BRACE: -100}},
    "json_schema": {"json_schema": _LETTERS},
    "regex": {"regex": "([a-z]{3}-[0-9]{2},)+", "min_tokens": NEW_TOKENS, "presence_penalty": 1},
    "lark": {"lark": "start: (<tool_call> /[a-z]{1,3}/ </tool_call>){30}"},
}


def order_for(options, generated=(), **fields):
    grammar = {
        name: options[name] for name in options.keys() & pb.Grammar.DESCRIPTOR.fields_by_name
    }
    sampling = {"temperature": 1, "seed": 3, "max_tokens": NEW_TOKENS, "top_logprobs": 2}
    sampling |= {name: options[name] for name in options.keys() - grammar.keys()}
    order = make_order(PROMPT, generated, stop_token_ids=[2], **sampling | fields)
    if grammar:
        order.grammar.CopyFrom(pb.Grammar(**grammar))
    return order


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_tokenizer(save_tiny_model(tmp_path_factory.mktemp("tiny"), "qwen3"))


@pytest.fixture
async def workers(model):
    settings = {"transfer": {"transport": "grpc"}, "pool": {"kv_cache_tokens": 8 * BLOCK_TOKENS}}
    clients = [
        WorkerClient(await start_worker(worker_spec(model, role, "builtin", **settings)))
        for role in ("prefill", "decode")
    ]
    yield clients
    for client in clients:
        await client.close()
        await client.server.close()


def assert_same(whole, *parts):
    assert [token for part in parts for token in part.tokens] == whole.tokens
    logprobs = [each.logprob for part in parts for each in part.logprobs]
    assert logprobs == pytest.approx([each.logprob for each in whole.logprobs], abs=1e-4)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
async def test_a_reply_is_the_same_however_it_is_served(workers, options):
    prefill, decode = workers
    whole = await prefill.run(order_for(options))
    assert len(whole.tokens) == len(whole.logprobs) > 30
    assert whole.tokens != (await prefill.run(order_for({}))).tokens

    first = await prefill.run(order_for(options, prefill_only=True))
    rest = await decode.run(order_for(options, first.tokens, ticket=first.ending.ticket))
    assert rest.starts[0].transferred_tokens == len(PROMPT)
    assert_same(whole, first, rest)

    for length in (2, 17, 30):
        resumed = await decode.run(order_for(options, whole.tokens[:length]))
        assert resumed.tokens == whole.tokens[length:]

    crowd = [decode.run(order_for(options, cache_salt=salt)) for salt in "abc"]
    for outcome in await asyncio.gather(*crowd):
        assert_same(whole, outcome)
    assert decode.load.preemptions


async def test_an_order_that_awaits_its_first_token_counts_it(workers):
    prefill, decode = workers
    options = OPTIONS["regex"]
    whole = await prefill.run(order_for(options))
    awaiting = order_for(options)
    awaiting.awaits_kv = True
    rest = asyncio.create_task(decode.run(awaiting))
    first = await prefill.run(order_for(options, prefill_only=True))
    kv_ready = pb.KvReady(
        order_id=awaiting.order_id, token_id=first.tokens[0], ticket=first.ending.ticket
    )
    decode.send(pb.Command(kv_ready=kv_ready))
    assert_same(whole, first, await rest)


async def test_a_cached_prompt_is_scored_whole_by_the_worker_that_hands_it_off(workers):
    prefill, decode = workers
    scored = {"prompt_logprobs": True}
    whole = await prefill.run(order_for(scored))
    first = await prefill.run(order_for(scored, prefill_only=True))
    rest = await decode.run(order_for(scored, first.tokens, ticket=first.ending.ticket))
    assert len(first.starts[0].prompt_logprobs) == len(PROMPT) - 1
    assert first.starts[0].prompt_logprobs == whole.starts[0].prompt_logprobs
    assert not rest.starts[0].prompt_logprobs


async def test_a_bad_grammar_is_rejected_and_the_worker_goes_on(workers):
    _, decode = workers
    for kindless in (False, True):
        order = order_for({"regex": "("})
        if kindless:
            order.grammar.Clear()
        assert (await decode.run(order)).ending.reason == pb.Ending.REJECTED
    assert len((await decode.run(order_for(OPTIONS["regex"]))).tokens) == NEW_TOKENS
    await decode.wait_until_idle()
