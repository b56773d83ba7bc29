"""The body and the reply of `/infer`: JSON, which binary tensors may follow."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from protocol.errors import RequestError
from router.api.triton.inference import MAX_ITEMS, Inference, InferRequest, refuse_shared_memory
from router.api.triton.repository import VERSION
from router.api.triton.tensors import Tensor, quoted
from router.generation.budget import Claim
from router.generation.delta import Delta
from router.generation.options import Json
from router.http.reply_format import ReplyFormat
from router.text.bounded_json import Body, JsonGauge, parse_body

# Says how many of a body's bytes are JSON.
JSON_BYTES_HEADER = "inference-header-content-length"


class InputTensor(Struct):
    name: str
    datatype: str
    shape: Annotated[list[int], Meta(max_length=MAX_ITEMS)]
    data: list[Any] | None = None
    parameters: Json = {}


class RequestedOutput(Struct):
    name: str
    parameters: Json = {}


class InferBody(Struct):
    inputs: Annotated[list[InputTensor], Meta(max_length=MAX_ITEMS)]
    id: str = ""
    outputs: Annotated[list[RequestedOutput], Meta(max_length=MAX_ITEMS)] = []
    parameters: Json = {}

    def is_binary(self, output: str) -> bool:
        by_default = self.parameters.get("binary_data_output")
        asked = (
            e.parameters.get("binary_data", by_default) for e in self.outputs if e.name == output
        )
        return bool(next(asked, by_default))


def read_infer(
    data: bytes, json_bytes: str | None, model_name: str, claim: Claim
) -> tuple[InferBody, InferRequest]:
    """`json_bytes` is the value of the header `JSON_BYTES_HEADER`."""
    offset = _json_length(json_bytes, len(data))
    gauge = JsonGauge()
    gauge.feed_whole(document := data[:offset])
    claim.resize(Body(data, gauge.objects).parsed_bytes)
    body = parse_body(document, InferBody)
    tensors = []
    for each in body.inputs:
        refuse_shared_memory(each.name, each.parameters)
        content: bytes | list[Any]
        if (size := each.parameters.get("binary_data_size")) is None:
            content = _flattened(each)
        elif type(size) is int and 0 <= size <= len(data) - offset:
            content, offset = data[offset : offset + size], offset + size
        else:
            raise RequestError(
                f"the binary_data_size of the input {quoted(each.name)} must be a number from 0 to "
                f"{len(data) - offset}, which is how many bytes the body has left"
            )
        tensors.append(Tensor(each.name, each.datatype, each.shape, content))
    if offset < len(data):
        raise RequestError(f"the body ends with {len(data) - offset} bytes that belong to no input")
    for output in body.outputs:
        refuse_shared_memory(output.name, output.parameters)
    outputs = [each.name for each in body.outputs]
    return body, InferRequest(model_name, body.id, tensors, outputs, body.parameters)


def _json_length(header: str | None, body_bytes: int) -> int:
    if header is None:
        return body_bytes
    # Python refuses to convert a number of thousands of digits.
    if header.isdecimal() and len(header) < 20 and 0 < int(header) <= body_bytes:
        return int(header)
    message = f"Inference-Header-Content-Length must be a number from 1 to {body_bytes}"
    raise RequestError(f"{message}, the length of the body")


def _flattened(tensor: InputTensor) -> list[Any]:
    """The data of a batch of one may be nested, as in `[["a prompt"]]`."""
    if tensor.data is None:
        raise RequestError(f"the input {quoted(tensor.name)} has no data and no binary_data_size")
    is_nested = len(tensor.data) == 1 and isinstance(tensor.data[0], list)
    return tensor.data[0] if is_nested else tensor.data


class InferFormat(ReplyFormat):
    def __init__(self, inference: Inference, body: InferBody) -> None:
        super().__init__(inference.generation)
        self._inference = inference
        self._body = body

    def whole(self, deltas: list[Delta]) -> Json | Response:
        inference, outputs, binaries = self._inference, [], []
        for tensor in inference.outputs(deltas[0]):
            output: Json = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            if self._body.is_binary(tensor.name):
                binaries.append(tensor.packed())
                output["parameters"] = {"binary_data_size": len(binaries[-1])}
            else:
                output["data"] = tensor.data
            outputs.append(output)
        reply: Json = {"model_name": inference.model_name, "model_version": VERSION}
        reply |= ({"id": inference.id} if inference.id else {}) | {"outputs": outputs}
        reply |= self._trace(0)
        if not binaries:
            return reply
        document = msgspec.json.encode(reply)
        return Response(
            b"".join([document, *binaries]),
            headers={JSON_BYTES_HEADER: str(len(document))},
            media_type="application/octet-stream",
        )

    def events(self, delta: Delta) -> bytes:
        raise AssertionError("a reply of /infer is never streamed")
