"""The methods of Triton's gRPC service."""

import asyncio
from collections.abc import Callable
from functools import partial

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from starlette.responses import Response

from protocol import kserve_pb2 as pb
from protocol.errors import RequestError
from router.api.admin.status import StatusRoutes
from router.api.triton.grpc_infer import StreamFormat, UnaryFormat, parse_message, read_infer
from router.api.triton.grpc_stream import InferStream
from router.api.triton.inference import Inference
from router.api.triton.repository import Repository
from router.generation.budget import Claim
from router.grpc.call import Call
from router.grpc.exchange import GrpcExchange, error_format, framed
from router.grpc.server import Method
from router.http.context import RequestContext
from router.http.endpoint import Endpoint, Handler, Operation
from router.http.handlers import Handlers
from router.http.shutdown import Shutdown
from router.model_directory import ModelDirectory
from router.observability.request_log import RequestLog
from router.tenants.directory import Directory

SERVICE = "inference.GRPCInferenceService"
# Each may hold a message of 4 MiB that never ends, and one of these methods needs no key.
_MAX_METADATA_READS = 32


class TritonService:
    def __init__(self, models: ModelDirectory, handlers: Handlers, status: StatusRoutes) -> None:
        self._models = models
        self._handlers = handlers
        self._repository = Repository(models, status)
        self._reads = asyncio.Semaphore(_MAX_METADATA_READS)

    def methods(
        self, shutdown: Shutdown, directory: Directory, request_log: RequestLog
    ) -> dict[str, Method]:
        def operation(name: str, handler: Handler, *, is_probe: bool = False) -> Operation:
            return Operation(
                "POST",
                f"/{SERVICE}/{name}",
                name,
                handler,
                access="anyone" if is_probe else "tenant",
                error_format=error_format,
            )

        infer = partial(self._handlers.generating, bytes)
        operations = [
            operation("ServerLive", _ignoring_message(self._live), is_probe=True),
            operation("ServerReady", _ignoring_message(self._server_ready), is_probe=True),
            operation("ModelReady", self._answering(self._model_ready), is_probe=True),
            operation("ServerMetadata", self._answering(self._server_metadata)),
            operation("ModelMetadata", self._answering(self._model_metadata)),
            operation("ModelConfig", self._answering(self._model_config)),
            operation("RepositoryIndex", self._answering(self._index)),
            *shutdown.guard(
                [
                    operation("ModelInfer", infer(partial(self._infer, on_stream=False))),
                    operation("ModelStreamInfer", infer(partial(self._infer, on_stream=True))),
                ]
            ),
        ]
        endpoints = {each.summary: Endpoint(each, directory, request_log) for each in operations}
        methods: dict[str, Method] = {n: partial(_unary, each) for n, each in endpoints.items()}
        methods["ModelStreamInfer"] = partial(_stream, endpoints["ModelStreamInfer"], directory)
        return methods

    def _answering(self, answer: Callable[[bytes, RequestContext], Message]) -> Handler:
        async def handle(context: RequestContext) -> Response:
            if self._reads.locked():
                message = "too many requests for metadata are still arriving; try again"
                raise RequestError(message, status=429, code="overloaded")
            async with self._reads:
                return Response(framed(answer(await context.body(), context)))

        return handle

    def _infer(
        self, data: bytes, context: RequestContext, claim: Claim, *, on_stream: bool
    ) -> UnaryFormat:
        message = parse_message(data, pb.InferRequest)
        self._repository.check(message.model_name, message.model_version, context.tenant)
        request = read_infer(message)
        inference = Inference(request, self._models, context, claim, can_stream=on_stream)
        return StreamFormat(inference, request, context) if on_stream else UnaryFormat(inference)

    def _live(self) -> Message:
        return pb.ServerLiveResponse(live=True)

    def _server_ready(self) -> Message:
        return pb.ReadyResponse(ready=self._repository.why_unready() is None)

    def _model_ready(self, data: bytes, _context: RequestContext) -> Message:
        request = parse_message(data, pb.ModelRequest)
        try:
            self._repository.check(request.name, request.version, None)
        except RequestError:
            return pb.ReadyResponse(ready=False)
        return pb.ReadyResponse(ready=self._repository.why_unready(request.name) is None)

    def _server_metadata(self, _data: bytes, _context: RequestContext) -> Message:
        return ParseDict(self._repository.server_metadata, pb.ServerMetadataResponse())

    def _model_metadata(self, data: bytes, context: RequestContext) -> Message:
        request = parse_message(data, pb.ModelRequest)
        metadata = self._repository.metadata(request.name, request.version, context.tenant)
        return ParseDict(metadata, pb.ModelMetadataResponse())

    def _model_config(self, data: bytes, context: RequestContext) -> Message:
        request = parse_message(data, pb.ModelRequest)
        config = self._repository.config(request.name, request.version, context.tenant)
        return ParseDict({"config": config}, pb.ModelConfigResponse())

    def _index(self, data: bytes, context: RequestContext) -> Message:
        only_ready = parse_message(data, pb.RepositoryIndexRequest).ready
        models = self._repository.index(context.tenant, only_ready=only_ready)
        return ParseDict({"models": models}, pb.RepositoryIndexResponse())


def _ignoring_message(answer: Callable[[], Message]) -> Handler:
    async def handle(_context: RequestContext) -> Response:
        return Response(framed(answer()))

    return handle


async def _unary(endpoint: Endpoint, call: Call) -> None:
    if (error := await GrpcExchange(call, call.read_only_message).run(endpoint)) is not None:
        call.fail(error)


async def _stream(endpoint: Endpoint, directory: Directory, call: Call) -> None:
    try:
        directory.authenticate(call.metadata.get("authorization"))
    except RequestError:
        # The endpoint refuses and counts the call, and reads none of its messages.
        await _unary(endpoint, call)
    else:
        await InferStream(call, endpoint).run()
