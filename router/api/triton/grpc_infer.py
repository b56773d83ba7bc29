"""The messages of ModelInfer and ModelStreamInfer."""

from collections.abc import Sequence, Sized
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from starlette.responses import Response

from protocol import kserve_pb2 as pb
from protocol.errors import RequestError
from router.api.triton.generate import MAX_ID_CHARS
from router.api.triton.inference import (
    MAX_ITEMS,
    Inference,
    InferRequest,
    refuse_shared_memory,
)
from router.api.triton.repository import VERSION
from router.api.triton.tensors import Tensor
from router.generation.delta import Delta
from router.grpc.exchange import framed, report_failure
from router.http.context import RequestContext
from router.http.reply_format import ReplyFormat

_IS_FINAL = "triton_final_response"
_WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"

M = TypeVar("M", bound=Message)


def parse_message(data: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError("the request is not a valid message of this method") from None


def read_infer(message: pb.InferRequest) -> InferRequest:
    for field in ("inputs", "outputs", "parameters"):
        _check_count(getattr(message, field), field)
    raw = message.raw_input_contents
    if raw and len(raw) != len(message.inputs):
        raise RequestError(
            f"raw_input_contents has {len(raw)} entries, but there are {len(message.inputs)} inputs"
        )
    for each in message.inputs:
        _check_count(each.shape, "a shape")
    parts: list[pb.Tensor | pb.InferRequest.Output] = [*message.inputs, *message.outputs]
    for part in parts:
        refuse_shared_memory(part.name, part.parameters)
    tensors = [
        Tensor(each.name, each.datatype, each.shape, raw[at] if raw else _elements(each.contents))
        for at, each in enumerate(message.inputs)
    ]
    parameters = {
        name: getattr(parameter, field)
        for name, parameter in message.parameters.items()
        if (field := parameter.WhichOneof("value"))
    }
    outputs = [each.name for each in message.outputs]
    return InferRequest(message.model_name, message.id, tensors, outputs, parameters)


def _check_count(items: Sized, name: str) -> None:
    if len(items) > MAX_ITEMS:
        raise RequestError(f"{name} has more than {MAX_ITEMS} entries")


def _elements(contents: pb.TensorContents) -> Sequence[Any]:
    return next((elements for _, elements in contents.ListFields()), [])


def stream_error(request: bytes, error: RequestError) -> bytes:
    """The response that ends one request of a stream with an error."""
    response = pb.StreamInferResponse(error_message=str(error))
    response.infer_response.parameters[_IS_FINAL].bool_param = True
    with suppress(DecodeError):
        response.infer_response.id = pb.InferRequestId.FromString(request).id[:MAX_ID_CHARS]
    return response.SerializeToString()


class UnaryFormat(ReplyFormat):
    """The reply of ModelInfer."""

    def __init__(self, inference: Inference) -> None:
        super().__init__(inference.generation)
        self._inference = inference

    def whole(self, deltas: list[Delta]) -> Response:
        return Response(self.events(deltas[0]))

    def events(self, delta: Delta) -> bytes:
        return framed(self._response(self._inference.outputs(delta)))

    def _response(self, outputs: list[Tensor]) -> pb.InferResponse:
        return pb.InferResponse(
            model_name=self._inference.model_name,
            model_version=VERSION,
            id=self._inference.id,
            outputs=[pb.Tensor(name=o.name, datatype=o.datatype, shape=o.shape) for o in outputs],
            raw_output_contents=[each.packed() for each in outputs],
        )


class StreamFormat(UnaryFormat):
    """The reply to one request of ModelStreamInfer."""

    def __init__(
        self, inference: Inference, request: InferRequest, context: RequestContext
    ) -> None:
        super().__init__(inference)
        self._context = context
        self._ends_empty = bool(request.parameters.get(_WANTS_EMPTY_FINAL))

    def events(self, delta: Delta) -> bytes:
        is_last = delta.finish_reason is not None
        if not (is_last or delta.text):
            return b""
        outputs = self._inference.outputs(delta)
        if is_last and self._ends_empty:
            return self._message(outputs, is_final=False) + self._message([], is_final=True)
        return self._message(outputs, is_final=is_last)

    def failure(self, error: RequestError) -> bytes:
        report_failure(self._context, error)
        return b""

    def _message(self, outputs: list[Tensor], *, is_final: bool) -> bytes:
        response = self._response(outputs)
        response.parameters[_IS_FINAL].bool_param = is_final
        return framed(pb.StreamInferResponse(infer_response=response))
