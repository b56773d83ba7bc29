"""Tiny models of each architecture, split over two real workers, against transformers."""

import asyncio

import pytest

from tests.support.stack import Stack
from tests.support.tiny_models import FAMILIES, MAIN_FAMILIES, reference_tokens, save_tiny_model
from tests.support.word_model import save_word_tokenizer
from tests.support.workers import BLOCK_TOKENS, random_prompt, worker_spec

pytestmark = pytest.mark.parametrize("transport", ["nixl", "grpc"])
NEW_TOKENS = 20
MODELS = [pytest.param(f, marks=() if f in MAIN_FAMILIES else pytest.mark.slow) for f in FAMILIES]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return save_word_tokenizer(save_tiny_model(tmp_path_factory.mktemp("tiny"), request.param))


@pytest.fixture
async def stack(model, transport):
    def spec(role, blocks):
        pool = {"kv_cache_tokens": blocks * BLOCK_TOKENS}
        return worker_spec(model, role, "builtin", transfer={"transport": transport}, pool=pool)

    async with Stack(spec("prefill", 64), spec("decode", 16), split="always") as stack:
        yield stack


async def assert_matches(stack, model, prompt, new_tokens=NEW_TOKENS):
    reply = await stack.greedy(prompt, new_tokens)
    assert reply.tokens == reference_tokens(model, prompt, new_tokens), "tokens differ"
    return reply


async def test_prompts_around_a_block_and_of_several_chunks(stack, model, transport):
    for length in (1, BLOCK_TOKENS - 1, BLOCK_TOKENS, BLOCK_TOKENS + 1, 150):
        reply = await assert_matches(stack, model, random_prompt(length))
        assert (reply.trace["transport"], reply.trace["transferred_tokens"]) == (transport, length)
    assert stack.load("decode").computed_prompt_tokens == 0
    await stack.wait_until_idle()


async def test_a_wholly_cached_prompt(stack, model, transport):
    prompt = random_prompt(3 * BLOCK_TOKENS)
    await assert_matches(stack, model, prompt)
    again = await assert_matches(stack, model, prompt)
    assert (again.cached_tokens, again.trace["transferred_tokens"]) == (2 * BLOCK_TOKENS, 0)
    assert stack.load("decode").computed_prompt_tokens == 0
    await stack.wait_until_idle()


async def test_preempted_requests(stack, model, transport):
    prompts = [random_prompt(20, seed) for seed in range(3)]
    replies = await asyncio.gather(*(stack.greedy(prompt, 110) for prompt in prompts))
    assert [each.tokens for each in replies] == [reference_tokens(model, p, 110) for p in prompts]
    assert stack.load("decode").preemptions > 0
    await stack.wait_until_idle()


async def test_a_request_that_ends_at_its_first_token(stack, model, transport):
    reply = await assert_matches(stack, model, random_prompt(30), new_tokens=1)
    assert reply.trace["decode_worker"] is None
    await stack.wait_until_idle()


async def test_one_corrupted_block_fails_the_comparison(stack, model, transport, monkeypatch):
    exchange = stack.worker("prefill").exchange
    memory, offer = exchange.service.memory, exchange.offer

    def offer_corrupted(*arguments, blocks):
        # The last, so that a sliding window sees it too.
        memory.write(blocks[-1], memory.read(blocks[0]))
        return offer(*arguments, blocks=blocks)

    monkeypatch.setattr(exchange, "offer", offer_corrupted)
    with pytest.raises(AssertionError, match="tokens differ"):
        await assert_matches(stack, model, random_prompt(3 * BLOCK_TOKENS))
