"""Several choices, several prompts, and the options that shape their text."""

import random

import pytest
from openai.types import Completion

from tests.support.api_stack import HELLO, ApiStack
from tests.support.word_model import VOCAB_SIZE, ids_of
from tests.support.workers import BLOCK_TOKENS, random_prompt

pytestmark = pytest.mark.asyncio(loop_scope="module")


def texts(reply):
    return [choice.text for choice in reply.choices]


async def stream_completion(stack, **body):
    """The client's type lacks the null `finish_reason` that such a stream has, OpenAI's too."""
    _, events = await stack.post("/v1/completions", body | {"stream": True, "temperature": 0})
    for choice in (choice for event in events[:-1] for choice in event["choices"]):
        choice["finish_reason"] = choice["finish_reason"] or "length"
    return [Completion.model_validate(event, strict=True) for event in events[:-1]]


async def test_n_choices_differ_repeat_with_their_seed_and_stream_alike(words):
    options = {"n": 3, "temperature": 1, "seed": 1, "max_tokens": 12}
    whole, streamed = await words.chat(**options), await words.gathered_chat(**options)
    contents = [choice.message.content for choice in whole.choices]
    assert len(set(contents)) == 3
    assert [choice.message.content for choice in streamed.choices] == contents
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 36)
    assert streamed.usage == whole.usage
    assert (await words.chat(**options | {"n": 1})).choices[0].message.content == contents[0]
    assert (await words.chat(**options | {"seed": 2})).choices[0].message.content not in contents


async def test_each_streamed_choice_ends_exactly_once(words):
    body = {"prompt": ["a", "sun"], "n": 2, "max_tokens": 20, "stop": "river", "stream": True}
    _, (*chunks, done) = await words.post("/v1/completions", body)
    for index in range(4):
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert [bool(each["finish_reason"]) for each in own] == [False] * (len(own) - 1) + [True]
    assert (done, len({chunk["id"] for chunk in chunks})) == ("[DONE]", 1)


async def test_a_batch_gives_each_prompt_its_own_reply_in_order(words):
    prompts = ["a good book", "the sun"]
    alone = [texts(await words.complete(each))[0] for each in prompts]
    batch = await words.complete(prompts, n=2)
    assert texts(batch) == [alone[0], alone[0], alone[1], alone[1]]
    assert [choice.index for choice in batch.choices] == [0, 1, 2, 3]
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (5, 32)
    assert texts(await words.complete([ids_of("a good book"), [0, *ids_of("sun")]])) == alone


async def test_choices_do_not_count_each_others_work_as_cached(words):
    reply = await words.complete(random_prompt(4 * BLOCK_TOKENS + 1), n=4)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0


async def test_echo_puts_the_prompt_first(words):
    plain = texts(await words.complete("a  good"))[0]
    assert texts(await words.complete("a  good", echo=True)) == ["a  good" + plain]
    chunks = await stream_completion(words, prompt=ids_of("a good"), echo=True, max_tokens=8)
    assert "".join(texts(chunk)[0] for chunk in chunks) == "a good" + plain
    alone = await words.complete("a good", 0, echo=True)
    assert (texts(alone), alone.usage.completion_tokens) == (["a good"], 0)


async def test_usage_can_come_with_every_chunk(words):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await stream_completion(words, prompt="a", max_tokens=50, stream_options=options)
    text = ""
    for chunk in chunks[:-1]:
        text += chunk.choices[0].text
        assert chunk.usage.completion_tokens == len(text.split())
    assert chunks[-1].usage.completion_tokens == 50


async def test_max_completion_tokens_wins_over_max_tokens(words):
    assert (await words.chat(max_completion_tokens=3)).usage.completion_tokens == 3


async def test_a_prompt_can_be_cut_to_its_end(words):
    prompt = random_prompt(5000)
    cut = await words.complete(prompt, extra_body={"truncate_prompt_tokens": 10})
    assert texts(cut) == texts(await words.complete(prompt[-10:]))
    fitted = await words.complete(prompt, extra_body={"truncate_prompt_tokens": -1})
    assert fitted.usage.total_tokens == 4096


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "good day"),
        ({"skip_special_tokens": False}, "good<|im_start|> day"),
        ({"stop": "d d"}, "goo"),
        ({"stop": "d d", "include_stop_str_in_output": True}, "good d"),
    ],
)
async def test_what_is_kept_of_a_replys_text(hermes, options, text):
    with hermes.saying("good<|im_start|> day"):
        assert texts(await hermes.complete("a", 50, extra_body=options)) == [text]


async def test_no_text_breaks_a_frame(hermes):
    text = 'a\n\ndata: [DONE]\r\n\r\n\x00\x0b\x1e\x85\u2028\u2029"\\'
    bodies = {
        "/v1/chat/completions": (
            {"messages": HELLO},
            lambda e: e["choices"][0]["delta"].get("content"),
        ),
        "/v1/completions": ({"prompt": "a"}, lambda event: event["choices"][0]["text"]),
        "/v1/responses": ({"input": "a", "instructions": text}, lambda event: event.get("delta")),
        "/v2/models/tiny/generate_stream": ({"text_input": "a"}, lambda e: e["text_output"]),
    }
    for path, (body, text_of) in bodies.items():
        with hermes.saying(text):
            _, events = await hermes.post(path, body | {"stream": True, "max_tokens": 99})
        assert "".join(text_of(e) or "" for e in events if e != "[DONE]") == text


@pytest.mark.parametrize("dialect", ["llama3", "mistral"])
async def test_any_tokens_and_stop_string_read_as_one_decode_across_the_hand_off(
    dialect_models, dialect
):
    rng = random.Random(dialect)
    async with ApiStack(dialect_models[dialect]) as stack:
        units = [stack.tokenizer.encode(c, add_special_tokens=False).ids for c in "🦩日é\n"]
        for _ in range(60):
            # The prefill worker draws the first byte of the first character.
            tokens = [t for t in rng.choice(units) if stack.tokenizer.id_to_token(t) != "▁"]
            for _ in range(rng.randint(1, 10)):
                tokens += rng.choice([rng.choice(units), [rng.randrange(3, VOCAB_SIZE)]])
            text = stack.tokenizer.decode(tokens)
            stop = text[(at := rng.randrange(len(text) + 2)) : at + 3] or "never"
            with stack.saying(tokens):
                whole, streamed = await stack.chat(stop=stop), await stack.gathered_chat(stop=stop)
            for reply in (whole, streamed):
                assert reply.choices[0].message.content == text.split(stop)[0], (tokens, stop)
        assert whole.baton["prefill_worker"]
