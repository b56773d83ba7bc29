"""Triton's gRPC service, on a router's own port."""

import asyncio
import struct

import grpc
import pytest
import pytest_asyncio
from grpc import StatusCode

from protocol import kserve_pb2 as pb
from router.api.triton.grpc_service import SERVICE
from router.grpc.server import MAX_MESSAGE_BYTES
from tests.support.api_stack import ApiStack, key_of
from tests.support.kserve import (
    WITH_GRPC,
    grpc_address,
    infer_request,
    is_final,
    kserve_client,
    text_of,
)
from tests.support.stack import MODEL
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")
ENDLESS = {"stream": True, "max_tokens": 4000, "end_id": -1}
STREAM_ROUTE = f"/{SERVICE}/ModelStreamInfer"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def triton(words):
    async with kserve_client(grpc_address(words)) as client:
        yield client


@pytest_asyncio.fixture(loop_scope="module")
async def paced(word_model):
    """Replies take long enough to be interrupted, and the tenant may have one at a time."""
    tenants = {"a": {"max_concurrent_requests": 1}}
    async with (
        ApiStack(word_model, step_ms=2, tenants=tenants, **WITH_GRPC) as stack,
        kserve_client(grpc_address(stack)) as client,
    ):
        yield stack, client, {"metadata": [("authorization", f"Bearer {key_of('a')}")]}


async def failure(awaitable):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await awaitable
    return raised.value.code(), raised.value.details()


async def read_all(call):
    responses = []
    while response := await call.read():
        responses.append(response)
    return responses


def streamed_text(responses):
    return "".join(text_of(r.infer_response) for r in responses if r.infer_response.outputs)


async def test_model_infer_gives_the_text_of_a_completion(words, triton):
    text = (await words.complete("a book", 6)).choices[0].text
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    response = await triton.infer(infer_request("ensemble", "a book", "7", max_tokens=6, **counts))
    assert (response.model_name, response.id, text_of(response)) == (
        "ensemble",
        "7",
        "a book" + text,
    )
    assert [list(each.shape) for each in response.outputs] == [[1], [1, 1], [1, 1]]
    prompt_tokens = words.orders[-1].prompt_tokens
    assert response.raw_output_contents[1:] == [struct.pack("<i", n) for n in (prompt_tokens, 6)]


async def test_typed_contents_and_the_vllm_backends_parameters_are_read(words, triton):
    request = pb.InferRequest(model_name=MODEL, parameters={"max_tokens": {"int64_param": 3}})
    for name, datatype, contents in [
        ("text_input", "BYTES", {"bytes_contents": [b"a"]}),
        ("sampling_parameters", "BYTES", {"bytes_contents": [b'{"temperature": "0.5"}']}),
        ("top_k", "UINT32", {"uint_contents": [9]}),
    ]:
        request.inputs.add(name=name, datatype=datatype, shape=[1], contents=contents)
    await triton.infer(request)
    sampling = words.orders[-1].sampling
    assert (sampling.max_tokens, sampling.temperature, sampling.top_k) == (3, 0.5, 9)


async def test_a_stream_answers_each_request_by_its_id_and_outlives_a_bad_one(words, triton):
    options = {"max_tokens": 20, "exclude_input_in_output": True}
    ending_empty = infer_request(MODEL, "the", "empty", stream=True, **options)
    ending_empty.parameters["triton_enable_empty_final_response"].bool_param = True
    responses = await read_all(
        triton.stream(
            infer_request(MODEL, "a", "bad", beam_width=2),
            infer_request(MODEL, "a", "streamed", stream=True, **options),
            infer_request(MODEL, "a", "whole", **options),
            ending_empty,
        )
    )
    by_id = {}
    for each in responses:
        by_id.setdefault(each.infer_response.id, []).append(each)
    for own in by_id.values():
        assert list(map(is_final, own)) == [False] * (len(own) - 1) + [True]
    assert "beam_width" in by_id["bad"][0].error_message
    assert (len(by_id["whole"]), len(by_id["empty"][-1].infer_response.outputs)) == (1, 0)
    for request_id, prompt in [("streamed", "a"), ("whole", "a"), ("empty", "the")]:
        assert (
            streamed_text(by_id[request_id]) == (await words.complete(prompt, 20)).choices[0].text
        )


async def test_an_error_ends_the_stream_if_the_client_asks_for_that(triton):
    call = triton.stream(infer_request("other", "a"), metadata=[("triton_grpc_error", "true")])
    assert (await failure(read_all(call)))[0] == StatusCode.NOT_FOUND


def changed(raw=None, **fields):
    """A request whose input `max_tokens` is spoiled."""
    request = infer_request(MODEL, "a", max_tokens=3)
    whole = {"name": "max_tokens", "datatype": "INT32", "shape": [1]}
    request.inputs[1].CopyFrom(pb.Tensor(**whole | fields))
    if raw is not None:
        request.raw_input_contents[1] = raw
    return request


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (changed(shape=[1, 2]), "'max_tokens' must have the shape [1] or [1, 1], not [1, 2]"),
        (changed(shape=[4, 1]), "send each prompt as a request of its own"),
        (changed(shape=[]), "shape"),
        (changed(shape=[1] * 65), "more than 64"),
        (changed(datatype="FP32"), "'max_tokens' must have the datatype INT32"),
        (changed(raw=b"\1"), "'max_tokens' has 1 bytes"),
        (changed(name="text_input"), "twice"),
        (changed(name="lora_weights"), "'lora_weights' is not supported"),
        (changed(name="stop_words", datatype="BYTES", shape=[1 << 60]), "elements"),
        (changed(name="stop_words", datatype="BYTES", shape=[-1]), "elements"),
        (changed(name="stop_words", datatype="BYTES"), "'stop_words' does not hold"),
        (changed(b"\1\0\0\0\xff", name="stop_words", datatype="BYTES"), "UTF-8"),
        (changed(parameters={"shared_memory_region": {"string_param": "x"}}), "shared memory"),
        (infer_request(MODEL, "a", stream=True), "ModelStreamInfer"),
        (infer_request(MODEL, "a", temperature=float("nan")), "temperature"),
        (infer_request(MODEL, "a", stop_words=["x"] * 65), "stop_words"),
        (infer_request(MODEL, "a", num_return_sequences=2), "num_return_sequences"),
        (infer_request(MODEL, "a", "x" * 2000), "the id"),
        (infer_request(MODEL, ""), "text_input"),
        (pb.InferRequest(inputs=[{}], raw_input_contents=[b"", b""]), "raw_input_contents"),
        (b"\xff\xff", "not a valid message"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_faulty_request_is_refused_by_name(triton, request_, cause):
    code, message = await failure(triton.infer(request_))
    assert code == StatusCode.INVALID_ARGUMENT
    assert cause in message


async def test_an_oversized_message_is_refused(triton):
    request = infer_request(MODEL, "a" * MAX_MESSAGE_BYTES)
    for call in (triton.infer(request), read_all(triton.stream(request))):
        code, message = await failure(call)
        assert code == StatusCode.RESOURCE_EXHAUSTED
        assert str(MAX_MESSAGE_BYTES) in message
    assert (await triton.call("ServerLive", b"", pb.ServerLiveResponse)).live


async def test_the_probes_and_the_metadata_agree_with_the_http_routes(words, triton):
    async def is_ready(**model):
        return (await triton.call("ModelReady", pb.ModelRequest(**model), pb.ReadyResponse)).ready

    assert (await triton.call("ServerReady", b"", pb.ReadyResponse)).ready
    assert await is_ready(name="ensemble", version="1")
    assert not await is_ready(name="other")
    assert not await is_ready(name="ensemble", version="2")
    model = pb.ModelRequest(name="ensemble")
    async with words.http.get("/v2/models/ensemble") as response:
        expected = pb.ModelMetadataResponse(**await response.json())
    assert await triton.call("ModelMetadata", model, pb.ModelMetadataResponse) == expected
    async with words.http.get("/v2/models/ensemble/config") as response:
        expected = pb.ModelConfigResponse(config=await response.json())
    assert await triton.call("ModelConfig", model, pb.ModelConfigResponse) == expected
    _, models = await words.post("/v2/repository/index", b"")
    assert models[1] == {"name": "ensemble", "version": "1", "state": "READY"}
    index = await triton.call("RepositoryIndex", b"", pb.RepositoryIndexResponse)
    assert index == pb.RepositoryIndexResponse(models=models)
    assert (await failure(triton.call("ModelStatistics", b"", pb.Empty)))[0].name == "UNIMPLEMENTED"


async def test_keys_limits_and_cancellation_are_those_of_http(paced):
    stack, triton, key = paced
    short = infer_request(MODEL, "a", max_tokens=2)
    for call in (triton.infer(short), read_all(triton.stream())):
        assert (await failure(call))[0] == StatusCode.UNAUTHENTICATED
    call = triton.stream(infer_request(MODEL, "a", **ENDLESS), **key)
    await call.read()
    code, message = await failure(triton.infer(short, **key))
    assert (code, "concurrent requests" in message) == (StatusCode.RESOURCE_EXHAUSTED, True)
    call.cancel()
    counted = stack.router.counts.requests
    await eventually(lambda: counted[STREAM_ROUTE, "a", "cancelled"] == 1)
    await stack.wait_until_idle()
    await triton.infer(short, **key)
    assert counted[STREAM_ROUTE, "", "denied"] == 1
    assert counted[f"/{SERVICE}/ModelInfer", "a", "rate_limited"] == 1


async def test_a_stream_goes_on_when_its_decode_worker_is_lost(paced):
    stack, triton, key = paced
    request = infer_request(MODEL, "a", **ENDLESS | {"max_tokens": 60})
    expected = streamed_text(await read_all(triton.stream(request, **key)))
    call = triton.stream(request, **key)
    begun = [await call.read() for _ in range(3)]
    await stack.worker("decode").close()
    assert streamed_text(begun + await read_all(call)) == expected
    await eventually(lambda: stack.router.counts.migrations == 1)


async def test_a_router_that_is_removed_finishes_its_requests_and_ends_its_streams(paced):
    stack, triton, key = paced
    idle, busy = triton.stream(**key), triton.stream(**key)
    await busy.write(infer_request(MODEL, "a", "open", **ENDLESS | {"max_tokens": 100}))
    await busy.read()
    draining = asyncio.create_task(stack.router.drain())
    assert (await failure(idle.read()))[0] == StatusCode.UNAVAILABLE
    await busy.write(infer_request(MODEL, "a", "late"))
    errors = {}
    while len(errors) < 2:
        if is_final(response := await busy.read()):
            errors[response.infer_response.id] = response.error_message
    assert errors["open"] == ""
    assert "open a new stream" in errors["late"]
    assert (await failure(busy.read()))[0] == StatusCode.UNAVAILABLE
    await draining


async def test_a_shutdown_ends_what_does_not_finish_with_an_error(paced):
    stack, triton, key = paced
    call = triton.stream(infer_request(MODEL, "a", "open", **ENDLESS), **key)
    await call.read()
    await stack.router.shutdown.drain(0)
    last = (await read_all(call))[-1]
    assert (last.infer_response.id, "shut down" in last.error_message) == ("open", True)
    assert (await failure(triton.infer(infer_request(MODEL, "a"), **key)))[0].name == "UNAVAILABLE"
    assert not (await triton.call("ServerReady", b"", pb.ReadyResponse)).ready


async def test_a_client_that_stops_reading_or_never_sends_is_cut_off(word_model):
    async with (
        ApiStack(word_model, api={"client_timeout_s": 0.2}, **WITH_GRPC) as stack,
        kserve_client(grpc_address(stack), options=[("grpc.http2.bdp_probe", 0)]) as triton,
    ):
        # Each response repeats the id, so a few dozen fill the window.
        unread = triton.stream(infer_request(MODEL, "a", "x" * 1000, **ENDLESS))
        silent = triton.channel.stream_unary(f"/{SERVICE}/ModelInfer")()
        assert await silent.code() == StatusCode.DEADLINE_EXCEEDED
        await eventually(lambda: stack.router.counts.requests[STREAM_ROUTE, "", "slow_client"])
        await stack.wait_until_idle()
        assert (await failure(read_all(unread)))[0] == StatusCode.DEADLINE_EXCEEDED
