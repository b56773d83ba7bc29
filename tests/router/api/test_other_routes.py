"""Triton's routes, the tokeniser's, and those that describe the API."""

import json
import re

import jsonschema
import openai
import pytest

from tests.support.api_stack import HELLO, WEATHER
from tests.support.stack import MODEL
from tests.support.word_model import ids_of

pytestmark = pytest.mark.asyncio(loop_scope="module")
GENERATE = f"/v2/models/{MODEL}/generate"


async def get(stack, path):
    async with stack.http.get(path) as response:
        return response.status, await response.json()


@pytest.mark.parametrize(
    "body",
    [
        {
            "max_tokens": 6,
            "bad_words": "",
            "stop_words": "",
            "pad_id": 2,
            "top_p": 0,
            "beam_width": 1,
        },
        {"parameters": {"stream": False, "temperature": 0, "max_tokens": "6"}},
        {"sampling_parameters": json.dumps({"temperature": "0", "max_tokens": 6})},
    ],
)
async def test_generate_takes_each_backends_parameters_and_repeats_the_input(words, body):
    text = (await words.complete("a book", 6)).choices[0].text
    expected = {"model_name": MODEL, "model_version": "1", "text_output": "a book" + text}
    assert await words.post(GENERATE, {"text_input": "a book"} | body) == (200, expected)


async def test_generate_stream_gives_the_reply_alone(words):
    body = {"text_input": "a", "max_tokens": 30, "temperature": 1, "random_seed": 4}
    _, whole = await words.post(GENERATE, body | {"exclude_input_in_output": True})
    _, events = await words.post("/v2/models/org/name/versions/1/generate_stream", body)
    assert "".join(each["text_output"] for each in events) == whole["text_output"]
    assert {each["model_name"] for each in events} == {"org/name"}
    word = whole["text_output"].split()[3]
    for stop in ({"stop_words": [f" {word}"]}, {"end_id": ids_of(word)[0]}):
        _, cut = await words.post(GENERATE, body | stop)
        assert cut["text_output"] == "a" + whole["text_output"].split(f" {word}")[0]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (GENERATE, {}, 400, "text_input"),
        (GENERATE, {"text_input": "a", "beam_width": 2}, 400, "beam_width"),
        (GENERATE, {"text_input": "a", "bad_words": ["sun"]}, 400, "bad_words"),
        (GENERATE, {"text_input": "a", "return_log_probs": True}, 400, "return_log_probs"),
        (GENERATE + "_stream", {"text_input": "a", "max_tokens": 5000}, 400, "4096"),
        ("/v2/models/other/generate", {"text_input": "a"}, 404, "other"),
        (f"/v2/models/{MODEL}/versions/2/generate", {"text_input": "a"}, 404, "version"),
    ],
)
async def test_an_error_is_tritons_one_string(words, path, body, status, cause):
    got, answer = await words.post(path, body)
    assert (got, list(answer)) == (status, ["error"])
    assert cause in answer["error"]


async def test_tritons_probes_and_metadata(words):
    paths = ["", "/health/live", "/health/ready", "/models/ensemble/ready", "/models/other/ready"]
    assert [(await get(words, f"/v2{path}"))[0] for path in paths] == [200, 200, 200, 200, 404]
    _, metadata = await get(words, "/v2/models/org/name")
    assert (metadata["name"], metadata["inputs"][0]["name"]) == ("org/name", "text_input")


async def test_a_model_is_found_by_any_of_its_names(words):
    assert [model.id async for model in words.client.models.list()] == [
        MODEL,
        "ensemble",
        "org/name",
    ]
    assert (await words.client.models.retrieve("org/name")).max_model_len == 4096
    with pytest.raises(openai.NotFoundError):
        await words.client.models.retrieve("other")


async def test_tokenize_and_detokenize_are_inverses(hermes):
    text = "good 🦩<|im_end|>"
    _, answer = await hermes.post("/tokenize", {"prompt": text, "return_token_strs": True})
    encoding = hermes.tokenizer.encode(text)
    assert (answer["tokens"], answer["token_strs"]) == (encoding.ids, encoding.tokens)
    assert (answer["count"], answer["max_model_len"]) == (len(encoding), 4096)
    assert await hermes.post("/detokenize", {"tokens": encoding.ids}) == (200, {"prompt": text})


async def test_tokenize_counts_past_the_context_but_not_without_end(words):
    assert (await words.post("/tokenize", {"prompt": "a " * 5000}))[1]["count"] == 5000
    refused = [("/tokenize", {"prompt": "a " * 2_000_000}), ("/tokenize", {})]
    for path, body in [*refused, ("/detokenize", {"tokens": [512]})]:
        assert (await words.post(path, body))[0] == 400


async def test_the_openapi_document_lists_real_routes_and_judges_bodies_as_they_do(words):
    _, document = await get(words, "/openapi.json")
    assert {"/v1/responses", "/v2/models/{name}/generate", "/metrics"} < document["paths"].keys()
    for template, (method,) in document["paths"].items():
        path = re.sub(r"{\w+}", MODEL, template.replace("{version}", "1"))
        async with words.http.request(method, path, data=b"{}") as response:
            is_answered = method == "get" or path == "/v2/repository/index"
            if path.endswith("/drain"):
                # The route takes no body. Its 404 names the worker, which a missing route's cannot.
                assert (await response.json())["error"]["code"] == "worker_not_found"
            else:
                # TGI's routes refuse a body with 422.
                assert response.status in ((200,) if is_answered else (400, 422)), path
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid({"messages": HELLO, "tools": [WEATHER], "seed": None})
    assert not validator.is_valid({"messages": HELLO, "temperature": 3})
