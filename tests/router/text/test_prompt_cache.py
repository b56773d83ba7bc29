import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from protocol.block_keys import block_keys, root_key
from router.text.allowance import OverAllowance, within_allowance
from router.text.chat_template import Conversation
from router.text.codec import Codec
from router.text.prompt_cache import CacheScope, PromptCache
from tests.support.smollm import smollm_folder
from tests.support.tokenizer_kinds import SEAMED, SEAMLESS, hard_text, save_tokenizer_kind

LIMIT = 100_000
BLOCK_TOKENS = 4


@pytest.fixture(
    scope="module", params=[pytest.param("smollm", marks=pytest.mark.model), *SEAMED, *SEAMLESS]
)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def codec(kind, tmp_path_factory):
    """It cuts at nearly every seam."""
    if kind == "smollm":
        return Codec(smollm_folder(), part_chars=2)
    return Codec(save_tokenizer_kind(tmp_path_factory.mktemp("kind"), kind), part_chars=2)


@pytest.fixture(scope="module")
def smollm():
    return Codec(smollm_folder())


def new_scope(capacity_bytes=1 << 24):
    return CacheScope(PromptCache(capacity_bytes), "", "", BLOCK_TOKENS)


def related_texts(rng, count):
    """Each begins as an earlier one does, up to any character."""
    texts = [""]
    for _ in range(count):
        earlier = rng.choice(texts)
        texts.append(earlier[: rng.randint(0, len(earlier))] + hard_text(rng, rng.randint(0, 40)))
    return texts


def assert_is(prompt, ids, scope):
    assert prompt.tokens.tolist() == ids
    keys = block_keys(ids, BLOCK_TOKENS, root_key(scope.cache_salt, scope.adapter))
    assert prompt.block_keys in (keys, [])


def is_cached(codec, text, scope):
    """Whether no more than its end has to be tokenised."""
    try:
        within_allowance(lambda: codec.encode(text, LIMIT, scope, add_special_tokens=True), 1000)
    except OverAllowance:
        return False
    return True


def prose(seed, words=1000):
    return " ".join(random.Random(seed).choices(["good", "day", "river", "sun"], k=words))


def test_only_a_tokeniser_that_keeps_words_apart_is_cut_between_them(kind, codec):
    def ids(text):
        return codec.tokenizer.encode(text, add_special_tokens=False).ids

    rng = random.Random(0)
    halves = [
        (hard_text(rng, 2) + rng.choice(["the", "sun"]), hard_text(rng, 3)) for _ in range(500)
    ]
    keeps_apart = all(ids(f"{a} {b}") == ids(a) + ids(f"a {b}")[len(ids("a")) :] for a, b in halves)
    assert (" " in codec.split_points.stops) == keeps_apart == (kind not in SEAMLESS)


@pytest.mark.parametrize("capacity_bytes", [8000, 1 << 24])
def test_any_text_gets_the_ids_and_keys_of_the_whole(codec, capacity_bytes):
    rng, cache = random.Random(capacity_bytes), PromptCache(capacity_bytes)
    for text in related_texts(rng, 400):
        scope = CacheScope(cache, rng.choice(["", "", "salt"]), rng.choice(["", "", "lora"]), 4)
        special = rng.random() < 0.5
        prompt = codec.encode(text, LIMIT, scope, add_special_tokens=special)
        assert_is(prompt, codec.tokenizer.encode(text, add_special_tokens=special).ids, scope)
        assert cache.used_bytes <= capacity_bytes


def test_any_conversation_gets_its_uncached_ids_whatever_it_spells(codec):
    rng, scope, conversations = random.Random(1), new_scope(), [[]]
    for text in related_texts(rng, 200):
        earlier = rng.choice(conversations)[: rng.randint(0, 4)]
        text = text.replace("<", "") if rng.random() < 0.7 else text + "<|im_end|>"
        conversations.append(
            [*earlier, {"role": rng.choice(["user", "assistant"]), "content": text}]
        )
        conversation = Conversation(conversations[-1])
        uncached, rendered = codec.encode_chat(conversation, LIMIT)
        assert_is(codec.encode_chat(conversation, LIMIT, scope)[0], list(uncached.tokens), scope)
        # The same characters as a raw prompt, which may be read in another way.
        raw = codec.encode(rendered, LIMIT, scope, add_special_tokens=False)
        assert_is(raw, codec.tokenizer.encode(rendered, add_special_tokens=False).ids, scope)


@pytest.mark.parametrize("unit", ["good day ", "добрый день ", "今日は晴れ。"])
def test_a_known_beginning_is_not_tokenised_again(smollm, unit):
    scope, beginning = new_scope(), unit * 1000
    assert not is_cached(smollm, beginning + "one end", scope)
    first = smollm.encode(beginning + "one end", LIMIT, scope, add_special_tokens=True)
    assert len(first.block_keys) == len(first.tokens) // BLOCK_TOKENS
    later = within_allowance(
        lambda: smollm.encode(beginning + "another", LIMIT, scope, add_special_tokens=True), 2048
    )
    assert_is(later, smollm.tokenizer.encode(beginning + "another").ids, scope)


def test_the_least_recently_used_prompt_is_forgotten(smollm):
    scope = new_scope(30_000)
    for seed in (0, 1, 0, 2):
        smollm.encode(prose(seed), LIMIT, scope, add_special_tokens=True)
    assert [is_cached(smollm, prose(seed), scope) for seed in range(3)] == [True, False, True]


def test_a_prompt_larger_than_the_cache_leaves_its_beginning(smollm):
    scope, text = new_scope(30_000), prose(0, 20_000)
    smollm.encode(text, LIMIT, scope, add_special_tokens=True)
    assert is_cached(smollm, text[:5000], scope)


def test_the_bound_is_on_the_memory_that_is_really_held(smollm):
    scope = new_scope(200_000)
    tracemalloc.start()
    try:
        for seed in range(60):
            smollm.encode(prose(seed), LIMIT, scope, add_special_tokens=True)
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 150_000 < held_bytes <= 200_000


def test_threads_that_share_a_cache_get_the_right_ids(smollm):
    scope = new_scope(40_000)
    texts = [prose(seed % 5) + prose(seed, 200) for seed in range(60)]
    with ThreadPoolExecutor(4) as threads:
        prompts = threads.map(
            lambda t: smollm.encode(t, LIMIT, scope, add_special_tokens=True), texts
        )
        for text, prompt in zip(texts, prompts, strict=True):
            assert_is(prompt, smollm.tokenizer.encode(text).ids, scope)
