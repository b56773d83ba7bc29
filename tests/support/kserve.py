"""A small client of Triton's gRPC API. tests/clients checks the same API with tritonclient."""

from contextlib import asynccontextmanager

import grpc

from protocol import kserve_pb2 as pb
from router.api.triton.grpc_service import SERVICE
from router.api.triton.repository import INPUTS
from router.api.triton.tensors import Tensor

# The routers of a test have no HAProxy, so nothing listens on this port.
WITH_GRPC = {"grpc_port": 8001}


def infer_request(model, text, request_id="", **inputs):
    """With the shapes that the TensorRT-LLM ensemble's clients send."""
    request = pb.InferRequest(model_name=model, id=request_id)
    for name, value in {"text_input": text, **inputs}.items():
        elements = value if isinstance(value, list) else [value]
        tensor = Tensor(name, INPUTS[name].datatype, [1, len(elements)], elements)
        request.inputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape)
        request.raw_input_contents.append(tensor.packed())
    return request


def text_of(response):
    return response.raw_output_contents[0][4:].decode()


def is_final(response):
    return response.infer_response.parameters["triton_final_response"].bool_param


class KserveClient:
    def __init__(self, channel):
        self.channel = channel

    def call(self, method, request, kind, **options):
        """`request` is a message or its bytes."""
        send = self.channel.unary_unary(f"/{SERVICE}/{method}", None, kind.FromString)
        return send(
            request if isinstance(request, bytes) else request.SerializeToString(), **options
        )

    def infer(self, request, **options):
        return self.call("ModelInfer", request, pb.InferResponse, **options)

    def stream(self, *requests, **options):
        """Without requests, the test writes them to the call that it gets."""
        return self.channel.stream_stream(
            f"/{SERVICE}/ModelStreamInfer",
            pb.InferRequest.SerializeToString,
            pb.StreamInferResponse.FromString,
        )(iter(requests) if requests else None, **options)


@asynccontextmanager
async def kserve_client(address, credentials=None, options=()):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
    if credentials is None:
        channel = grpc.aio.insecure_channel(address, options)
    else:
        channel = grpc.aio.secure_channel(address, credentials, options)
    async with channel:
        yield KserveClient(channel)


def grpc_address(stack):
    """For a stack that was made `WITH_GRPC`."""
    return stack.control_plane.listed[0]["grpc_address"]
