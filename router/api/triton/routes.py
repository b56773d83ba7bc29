"""Triton's /v2 routes."""

from functools import partial

from msgspec import Struct
from starlette.responses import Response

from protocol.errors import RequestError
from router.api.admin.status import StatusRoutes
from router.api.triton.generate import GenerateBody, TritonFormat, as_completion, triton_error
from router.api.triton.http_infer import JSON_BYTES_HEADER, InferBody, InferFormat, read_infer
from router.api.triton.inference import Inference
from router.api.triton.repository import Repository
from router.generation.budget import Claim
from router.generation.options import Json
from router.http.context import RequestContext
from router.http.endpoint import Operation
from router.http.handlers import Handlers
from router.http.responses import json_response
from router.model_directory import ModelDirectory
from router.text.bounded_json import JsonGauge, parse_body


class IndexBody(Struct):
    # List only the models that are ready.
    ready: bool = False


class TritonRoutes:
    def __init__(self, models: ModelDirectory, handlers: Handlers, status: StatusRoutes) -> None:
        self._models = models
        self._handlers = handlers
        self._status = status
        self._repository = Repository(models, status)

    def operations(self) -> list[Operation]:
        get = partial(Operation, "GET", error_format=triton_error)
        probe = partial(get, access="anyone")
        post = partial(Operation, "POST", body=GenerateBody, error_format=triton_error)
        whole = self._handlers.generating(Json, partial(self._generate, stream=False))
        stream = self._handlers.generating(Json, partial(self._generate, stream=True))
        infer = self._handlers.generating(bytes, self._infer)
        index = self._handlers.answering(bytes, self._index)
        events = ("text/event-stream",)
        tensors = ("application/json", "application/octet-stream")
        # A name may hold slashes, so the longer paths go first.
        models = ["/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"]
        return [
            *(post(f"{m}/generate", "Complete a text", whole) for m in models),
            *(
                post(f"{m}/generate_stream", "Stream it", stream, media_types=events)
                for m in models
            ),
            *(
                post(f"{m}/infer", "Complete a tensor", infer, body=InferBody, media_types=tensors)
                for m in models
            ),
            *(probe(f"{m}/ready", "Whether the model is served", self._ready) for m in models),
            *(get(f"{m}/config", "The model's configuration", self._config) for m in models),
            *(get(m, "Describe the model", self._describe_model) for m in models),
            post("/v2/repository/index", "List the models", index, body=IndexBody),
            probe("/v2/health/live", "Whether the router lives", self._status.health),
            probe("/v2/health/ready", "Whether requests can be served", self._status.ready),
            get("/v2", "Describe the server", self._describe_server),
        ]

    def _generate(
        self, body: Json, context: RequestContext, claim: Claim, *, stream: bool
    ) -> TritonFormat:
        completion, lead_text = as_completion(body, self._model_name(context), stream=stream)
        model = self._models.route(completion, context)
        generation = model.generate(completion, context.tenant, claim)
        return TritonFormat(generation, lead_text, body.get("id"))

    def _infer(self, data: bytes, context: RequestContext, claim: Claim) -> InferFormat:
        json_bytes = context.header(JSON_BYTES_HEADER.encode())
        body, request = read_infer(data, json_bytes, self._model_name(context), claim)
        inference = Inference(request, self._models, context, claim, can_stream=False)
        return InferFormat(inference, body)

    def _index(self, data: bytes, context: RequestContext) -> list[Json]:
        JsonGauge().feed_whole(data)
        # tritonclient sends an empty body.
        only_ready = parse_body(data or b"{}", IndexBody).ready
        return self._repository.index(context.tenant, only_ready=only_ready)

    async def _ready(self, context: RequestContext) -> Response:
        name, version = _name_and_version(context)
        try:
            self._repository.check(name, version, None)
        except RequestError:
            # This route needs no key, so it does not list the names that there are.
            raise RequestError("this model is not served here", status=404) from None
        return self._status.readiness(self._models.sides(name, None))

    async def _config(self, context: RequestContext) -> Response:
        return json_response(self._repository.config(*_name_and_version(context), context.tenant))

    async def _describe_model(self, context: RequestContext) -> Response:
        return json_response(self._repository.metadata(*_name_and_version(context), context.tenant))

    async def _describe_server(self, _context: RequestContext) -> Response:
        return json_response(self._repository.server_metadata)

    def _model_name(self, context: RequestContext) -> str:
        name, version = _name_and_version(context)
        self._repository.check(name, version, context.tenant)
        return name


def _name_and_version(context: RequestContext) -> tuple[str, str]:
    return context.path_params["name"], context.path_params.get("version", "")
