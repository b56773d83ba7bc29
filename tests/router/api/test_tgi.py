"""TGI's routes. tests/clients checks them with Hugging Face's client."""

import pytest

from tests.support.api_stack import ApiStack
from tests.support.dialect_models import save_dialect_model
from tests.support.stack import MODEL
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")


def body(inputs="a book", **parameters):
    return {"inputs": inputs, "parameters": parameters}


def text_of(tokens):
    return "".join(each["text"] for each in tokens if not each["special"])


async def test_each_route_gives_the_text_of_a_greedy_completion(words):
    text = (await words.complete("a book", 9)).choices[0].text
    request = body(max_new_tokens=9)
    assert await words.post("/generate", request) == (200, {"generated_text": text})
    assert await words.post("/", request) == (200, [{"generated_text": text}])
    for path, extra in [("/generate_stream", {}), ("/", {"stream": True})]:
        _, events = await words.post(path, request | extra)
        assert [each["index"] for each in events] == list(range(1, 10))
        assert text_of(each["token"] for each in events) == text
        assert [each["generated_text"] for each in events] == [None] * 8 + [text]
    _, full = await words.post("/generate", body(max_new_tokens=9, return_full_text=True))
    assert full["generated_text"] == "a book" + text


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({"temperature": 1, "top_p": 1, "do_sample": False}, 0),
        ({"do_sample": True}, 1),
        ({"top_k": 5}, 1),
        ({"temperature": 0.5}, 0.5),
    ],
)
async def test_it_samples_when_tgi_would(words, parameters, temperature):
    request = body(max_new_tokens=1, details=True, seed=3, **parameters)
    _, reply = await words.post("/generate", request)
    assert words.orders[-1].sampling.temperature == temperature
    assert reply["details"]["seed"] == (3 if temperature else None)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [([], "good 🦩 day", "eos_token"), ([" d"], "good 🦩 d", "stop_sequence")],
)
async def test_the_tokens_add_up_to_the_text_however_it_ends(hermes, stop, text, reason):
    with hermes.saying("good 🦩 day"):
        _, whole = await hermes.post("/generate", body(details=True, stop=stop))
        _, events = await hermes.post("/generate_stream", body(details=True, stop=stop))
    tokens, details = whole["details"]["tokens"], events[-1]["details"]
    assert [each["token"] for each in events] == tokens
    assert text_of(tokens) == whole["generated_text"] == events[-1]["generated_text"] == text
    assert tokens[-1]["special"] == (reason == "eos_token")
    assert (details["finish_reason"], details["generated_tokens"]) == (reason, len(tokens))
    assert details["input_length"] == hermes.orders[-1].prompt_tokens


async def test_the_default_length_yields_to_the_context(words):
    with words.saying("a"):
        for prompt_words in (1, 4000):
            await words.post("/generate", {"inputs": " ".join(["a"] * prompt_words)})
    short, long = words.orders[-2:]
    assert (short.sampling.max_tokens, long.sampling.max_tokens) == (
        1024,
        4096 - long.prompt_tokens,
    )


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({}, 422, "inputs"),
        (body(max_new_tokens=0), 422, "max_new_tokens"),
        (body(max_new_tokens=5000), 422, "4096"),
        (body(best_of=2), 422, "best_of"),
        (body(typical_p=0.9), 422, "typical_p"),
        (body(watermark=True), 422, "watermark"),
        (body(decoder_input_details=True), 422, "decoder_input_details"),
        (body(grammar={"type": "regex", "value": {}}), 422, "grammar"),
        (body(grammar={"type": "json", "value": "{"}), 422, "grammar"),
        (body(adapter_id="other"), 404, "other"),
    ],
)
async def test_an_error_has_tgis_form_and_names_the_field(words, request_, status, cause):
    got, answer = await words.post("/generate_stream", request_)
    assert (got, answer["error_type"]) == (status, "validation")
    assert cause in answer["error"]


async def test_info_describes_the_model_and_the_root_still_leads_to_the_status_page(words):
    async with words.http.get("/info") as response:
        info = await response.json()
    assert (info["model_id"], info["max_total_tokens"]) == (MODEL, 4096)
    async with words.http.get("/") as response:
        assert response.url.path == "/status"


async def test_details_have_the_log_probabilities_of_a_completion(tmp_path):
    model = save_tiny_model(save_dialect_model(tmp_path, "hermes"), "qwen3")
    async with ApiStack(model, "builtin", fast_path=False) as stack:
        echoed = {
            "prompt": "a book",
            "max_tokens": 4,
            "temperature": 0,
            "echo": True,
            "logprobs": 2,
        }
        _, completion = await stack.post("/v1/completions", echoed)
        request = body(max_new_tokens=4, decoder_input_details=True, top_n_tokens=2)
        _, (reply,) = await stack.post("/", request)
        grammar = {"type": "regex", "value": "(sun|moon)"}
        _, held = await stack.post("/generate", body(grammar=grammar))
    details = reply["details"]
    logprobs = [each["logprob"] for each in details["prefill"] + details["tokens"]]
    expected = completion["choices"][0]["logprobs"]["token_logprobs"]
    assert logprobs == pytest.approx(expected, abs=1e-4)
    assert [len(each) for each in details["top_tokens"]] == [2] * 4
    assert held["generated_text"].strip() in ("sun", "moon")
