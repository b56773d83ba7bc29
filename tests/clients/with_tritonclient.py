"""Uses a cluster with tritonclient. Arguments: the HTTP and gRPC addresses, a key, a prompt, and
the 12 tokens that follow it."""

import asyncio
import queue
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

MODEL = "ensemble"


def inputs(api, prompt, **changes):
    """The tensors that the TensorRT-LLM backend's example client sends."""
    arrays = {
        "text_input": np.array([[prompt]], object),
        "max_tokens": np.array([[12]], np.int32),
        "stream": np.array([[False]]),
        "beam_width": np.array([[1]], np.int32),
        "temperature": np.array([[1.0]], np.float32),
        "top_k": np.array([[1]], np.int32),
        "seed": np.array([[7]], np.uint64),
        "stop_words": np.array([["never said", "nor this"]], object),
        "exclude_input_in_output": np.array([[True]]),
    } | changes
    return [
        api.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)).set_data_from_numpy(each)
        for name, each in arrays.items()
    ]


def text_of(result):
    (text,) = result.as_numpy("text_output")
    return text if isinstance(text, str) else text.decode()


def refusal(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except InferenceServerException as error:
        return f"{error.status()}: {error.message()}"
    raise AssertionError(f"{arguments} was served")


def check_whole_replies(api, client, key, prompt, expected):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(MODEL, "1")
    assert not client.is_model_ready("other")
    assert text_of(client.infer(MODEL, inputs(api, prompt), **key())) == expected
    outputs = [api.InferRequestedOutput(name) for name in ("text_output", "num_output_tokens")]
    result = client.infer(MODEL, inputs(api, prompt), outputs=outputs, **key())
    assert (text_of(result), result.as_numpy("num_output_tokens").tolist()) == (expected, [[12]])
    two_prompts = inputs(api, prompt, text_input=np.array([["a"], ["b"]], object))
    assert "'text_input' must have the shape" in refusal(client.infer, MODEL, two_prompts, **key())
    assert "API key" in refusal(client.infer, MODEL, inputs(api, prompt))


def check_http(address, key, prompt, expected):
    api = tritonclient.http
    with api.InferenceServerClient(address) as client:
        check_whole_replies(api, client, key, prompt, expected)
        assert client.get_server_metadata(**key())["name"] == "baton"
        assert client.get_model_metadata(MODEL, **key())["inputs"][0]["name"] == "text_input"
        assert client.get_model_config(MODEL, **key())["input"][0]["data_type"] == "TYPE_STRING"
        assert MODEL in [each["name"] for each in client.get_model_repository_index(**key())]
        text = api.InferInput("text_input", [1], "BYTES")
        text.set_data_from_numpy(np.array([prompt], object), binary_data=False)
        as_json = [api.InferRequestedOutput("text_output", binary_data=False)]
        result = client.infer(MODEL, [text], outputs=as_json, request_id="mine", **key())
        assert text_of(result).startswith(prompt + expected)
        assert result.get_response()["id"] == "mine"
        compressed = {"request_compression_algorithm": "gzip"}
        assert text_of(client.infer(MODEL, inputs(api, prompt), **compressed, **key())) == expected
        assert refusal(client.load_model, MODEL, **key()).startswith("404: there is no such route")


def check_grpc(address, key, prompt, expected):
    api = tritonclient.grpc
    with api.InferenceServerClient(address) as client:
        check_whole_replies(api, client, key, prompt, expected)
        assert client.get_server_metadata(**key()).name == "baton"
        assert client.get_model_metadata(MODEL, **key()).inputs[0].name == "text_input"
        config = client.get_model_config(MODEL, as_json=True, **key())["config"]
        assert config["model_transaction_policy"] == {"decoupled": True}
        assert config["output"][0] == {
            "name": "text_output",
            "data_type": "TYPE_STRING",
            "dims": ["-1"],
        }
        optional = {
            each["name"]: each["data_type"] for each in config["input"] if "optional" in each
        }
        sent = {each.name(): f"TYPE_{each.datatype()}" for each in inputs(api, prompt)[1:]}
        assert (sent | {"stop_words": "TYPE_STRING"}).items() <= optional.items()
        assert MODEL in [each.name for each in client.get_model_repository_index(**key()).models]
        for compression in (None, "gzip"):
            oversized = inputs(api, "a" * (5 << 20))
            cause = refusal(
                client.infer, MODEL, oversized, compression_algorithm=compression, **key()
            )
            assert "RESOURCE_EXHAUSTED" in cause, cause

        responses = queue.SimpleQueue()
        client.start_stream(lambda result, error: responses.put(error or result), **key())
        client.async_stream_infer(MODEL, inputs(api, prompt, beam_width=np.array([[2]], np.int32)))
        assert "beam_width" in responses.get(timeout=60).message()
        streamed = inputs(api, prompt, stream=np.array([[True]]))
        texts = {"first": [], "second": []}
        for request_id in texts:
            client.async_stream_infer(MODEL, streamed, request_id=request_id)
        client.stop_stream()
        while not responses.empty():
            result = responses.get()
            texts[result.get_response().id].append(text_of(result))
        for pieces in texts.values():
            assert (len(pieces) > 1, "".join(pieces)) == (True, expected)


async def check_grpc_with_asyncio(address, key, prompt, expected):
    api = tritonclient.grpc.aio

    async def requests():
        yield {
            "model_name": MODEL,
            "inputs": inputs(api, prompt, stream=np.array([[True]])),
            "parameters": {"cache_salt": "apart"},
        }

    async with api.InferenceServerClient(address) as client:
        results = [result async for result, _ in client.stream_infer(requests(), **key())]
    assert "".join(map(text_of, results)) == expected
    assert results[-1].get_response().parameters["triton_final_response"].bool_param


def main(http_address, grpc_address, api_key, prompt, expected):
    def key():
        """New each time, because the HTTP client adds its own headers to those that it is given."""
        return {"headers": {"authorization": f"Bearer {api_key}"}}

    check_http(http_address, key, prompt, expected)
    check_grpc(grpc_address, key, prompt, expected)
    asyncio.run(check_grpc_with_asyncio(grpc_address, key, prompt, expected))


if __name__ == "__main__":
    main(*sys.argv[1:])
