"""What the router has to tokenise again, which is what a caller could time."""

import random
import threading

import pytest

from router.text import codec
from tests.support.api_stack import ApiStack, bearer
from tests.support.word_model import ids_of

TENANTS = {"a": {}, "b": {}, "c": {"cache_group": "a"}, "d": {"cache_group": "a"}}


def prose(seed, words=1500):
    return " ".join(random.Random(seed).choices(["good", "day", "river", "sun"], k=words))


@pytest.fixture
def tokenised(monkeypatch):
    """The characters of each call to the tokeniser, and whether it held up the event loop."""
    calls, encode = [], codec._encode

    def noted(tokenizer, texts, *args):
        calls.append((sum(map(len, texts)), threading.current_thread() is threading.main_thread()))
        return encode(tokenizer, texts, *args)

    monkeypatch.setattr(codec, "_encode", noted)
    return calls


async def was_known(stack, tokenised, prompt, tenant=None, **fields):
    tokenised.clear()
    body = {"prompt": prompt, "max_tokens": 1} | fields
    assert (await stack.post("/v1/completions", body, tenant and bearer(tenant)))[0] == 200
    return sum(chars for chars, _ in tokenised) < len(prompt) / 4


async def test_a_prompt_is_known_only_to_those_that_share_its_kv(word_model, tokenised):
    async with ApiStack(word_model, tenants=TENANTS) as stack:
        known = [await was_known(stack, tokenised, prose(0), tenant) for tenant in "aabcd"]
        assert known == [False, True, False, False, True]
        salted = [await was_known(stack, tokenised, prose(0), "a", cache_salt=s) for s in "xxy"]
        assert salted == [False, True, False]


async def test_a_tenant_cannot_push_out_anothers_prompts(word_model, tokenised):
    async with ApiStack(word_model, tenants=TENANTS, api={"prompt_cache_mib": 0.2}) as stack:
        for tenant, seed in [("a", 0), *(("b", seed) for seed in range(15))]:
            await was_known(stack, tokenised, prose(seed), tenant)
        assert await was_known(stack, tokenised, prose(0), "a")
        assert not await was_known(stack, tokenised, prose(0), "b")


async def test_the_cache_can_be_turned_off(word_model, tokenised):
    async with ApiStack(word_model, api={"prompt_cache_mib": 0}) as stack:
        assert [await was_known(stack, tokenised, prose(0)) for _ in range(2)] == [False, False]


async def test_only_a_short_new_ending_is_tokenised_on_the_event_loop(word_model, tokenised):
    system = {"role": "system", "content": prose(0)}
    async with ApiStack(word_model) as stack:
        places = []
        for question in ("sun", "river", prose(1)):
            tokenised.clear()
            await stack.chat([system, {"role": "user", "content": question}], max_tokens=1)
            places.append({is_on_loop for _, is_on_loop in tokenised})
    assert places == [{False}, {True}, {False}]


@pytest.mark.parametrize("kept_tokens", [None, 1000, 2000])
async def test_cached_keys_lead_to_the_worker_that_has_the_blocks(word_model, kept_tokens):
    async with ApiStack(word_model) as stack:
        submit, states = stack.router.model.dispatcher.submit, []
        stack.router.model.dispatcher.submit = lambda state: (states.append(state), submit(state))
        for prompt in (prose(0), prose(0), ids_of(prose(0))):
            await stack.complete(prompt, extra_body={"truncate_prompt_tokens": kept_tokens})
        stored = stack.worker("prefill").worker.snapshot().keys
    assert states[0].keys == states[1].keys == states[2].keys
    assert set(states[1].keys) == set(stored)
