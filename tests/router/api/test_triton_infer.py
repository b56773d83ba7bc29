"""Triton's `/infer` route. Its tensors are checked by the code that the gRPC tests cover."""

import json
import struct

import pytest

from tests.support.stack import MODEL

pytestmark = pytest.mark.asyncio(loop_scope="module")
INFER = f"/v2/models/{MODEL}/infer"
JSON_BYTES = "Inference-Header-Content-Length"
TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": [["a book"]]}
LENGTH = {"name": "max_tokens", "datatype": "INT32", "shape": [1], "data": [6]}


def binary_text(size):
    return TEXT | {"data": None, "parameters": {"binary_data_size": size}}


def with_binary(body, data):
    document = json.dumps(body).encode()
    return document + data, {JSON_BYTES: str(len(document))}


async def test_json_tensors_give_a_json_reply_with_the_id(words):
    text = "a book" + (await words.complete("a book", 6)).choices[0].text
    output = {"name": "text_output", "datatype": "BYTES", "shape": [1], "data": [text]}
    expected = {"model_name": MODEL, "model_version": "1", "id": "7", "outputs": [output]}
    assert await words.post(INFER, {"id": "7", "inputs": [TEXT, LENGTH]}) == (200, expected)


async def test_binary_tensors_are_not_taken_for_json(words):
    prompt = "[" * 200
    outputs = [
        {"name": "num_output_tokens"},
        {"name": "text_output", "parameters": {"binary_data": True}},
    ]
    body = {"inputs": [binary_text(204), LENGTH], "outputs": outputs}
    data, headers = with_binary(body, struct.pack("<I", 200) + prompt.encode())
    async with words.http.post(INFER, data=data, headers=headers) as response:
        reply, json_bytes = await response.read(), int(response.headers[JSON_BYTES])
    count, text = json.loads(reply[:json_bytes])["outputs"]
    expected = (prompt + (await words.complete(prompt, 6)).choices[0].text).encode()
    assert reply[json_bytes:] == struct.pack("<I", len(expected)) + expected
    assert (count["data"], text["parameters"]) == ([6], {"binary_data_size": len(expected) + 4})


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ({}, None, "inputs"),
        ({"inputs": [LENGTH]}, None, "text_input"),
        ({"inputs": [TEXT | {"shape": [2, 1]}]}, None, "'text_input' must have the shape"),
        ({"inputs": [TEXT | {"data": ["a", "b"]}]}, None, "but 2 element(s)"),
        ({"inputs": [TEXT | {"data": None}]}, None, "has no data"),
        ({"inputs": [TEXT, LENGTH | {"data": [True]}]}, None, "not of the datatype INT32"),
        ({"inputs": [TEXT], "outputs": [{"name": "context_logits"}]}, None, "context_logits"),
        ({"inputs": [TEXT]}, {JSON_BYTES: "9999"}, JSON_BYTES),
        ({"inputs": [TEXT]}, {JSON_BYTES: "many"}, JSON_BYTES),
        (*with_binary({"inputs": [binary_text(9)]}, b"\1\0\0\0a"), "binary_data_size"),
        (*with_binary({"inputs": [binary_text(5)]}, b"\1\0\0\0ab"), "belong to no input"),
        (b"[" * 200, None, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_faulty_body_is_refused_by_name(words, body, headers, cause):
    status, answer = await words.post(INFER, body, headers)
    assert (status, list(answer)) == (400, ["error"])
    assert cause in answer["error"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v2/systemsharedmemory/status", 404),
        ("POST", f"/v2/repository/models/{MODEL}/load", 404),
        ("GET", "/v2/models/other/config", 404),
        ("GET", f"/v2/models/{MODEL}/versions/2/config", 404),
        ("GET", INFER, 405),
    ],
)
async def test_every_path_below_v2_has_tritons_error(words, method, path, status):
    async with words.http.request(method, path) as response:
        assert response.status == status
        assert isinstance((await response.json())["error"], str)


async def test_each_response_of_generate_repeats_the_id(words):
    body = {"text_input": "a", "id": "mine"}
    _, whole = await words.post(f"/v2/models/{MODEL}/generate", body)
    _, events = await words.post(f"/v2/models/{MODEL}/generate_stream", body)
    assert {each["id"] for each in [whole, *events]} == {"mine"}
