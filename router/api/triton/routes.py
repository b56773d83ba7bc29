"""Triton's /v2 routes."""

from functools import partial

from starlette.responses import Response

from protocol.errors import RequestError
from router.api.admin.status import StatusRoutes
from router.api.openapi import baton_version
from router.api.triton.generate import (
    VERSION,
    GenerateBody,
    TritonFormat,
    as_completion,
    model_metadata,
    triton_error,
)
from router.generation.budget import Claim
from router.generation.options import Json
from router.http.context import RequestContext
from router.http.endpoint import Operation
from router.http.handlers import Handlers
from router.http.responses import json_response
from router.served_model import ServedModel


class TritonRoutes:
    def __init__(self, model: ServedModel, handlers: Handlers, status: StatusRoutes) -> None:
        self._model = model
        self._handlers = handlers
        self._status = status
        self._server = {"name": "baton", "version": baton_version(), "extensions": ["generate"]}

    def operations(self) -> list[Operation]:
        get = partial(Operation, "GET", error_format=triton_error)
        probe = partial(get, access="anyone")
        post = partial(Operation, "POST", body=GenerateBody, error_format=triton_error)
        whole = self._handlers.generating(Json, partial(self._generate, stream=False))
        stream = self._handlers.generating(Json, partial(self._generate, stream=True))
        events = ("text/event-stream",)
        # A name may hold slashes, so the longer paths go first.
        models = ["/v2/models/{name:path}/versions/{version}", "/v2/models/{name:path}"]
        return [
            *(post(f"{m}/generate", "Complete a text", whole) for m in models),
            *(
                post(f"{m}/generate_stream", "Stream it", stream, media_types=events)
                for m in models
            ),
            *(probe(f"{m}/ready", "Whether the model is served", self._ready) for m in models),
            *(get(m, "Describe the model", self._describe_model) for m in models),
            probe("/v2/health/live", "Whether the router lives", self._status.health),
            probe("/v2/health/ready", "Whether requests can be served", self._status.ready),
            get("/v2", "Describe the server", self._describe_server),
        ]

    def _generate(
        self, body: Json, context: RequestContext, claim: Claim, *, stream: bool
    ) -> TritonFormat:
        completion, lead_text = as_completion(body, self._model_name(context), stream=stream)
        return TritonFormat(self._model.generate(completion, context.tenant, claim), lead_text)

    async def _ready(self, context: RequestContext) -> Response:
        try:
            self._model_name(context)
        except RequestError:
            # This route needs no key, so it does not list the names that there are.
            raise RequestError("this model is not served here", status=404) from None
        return await self._status.ready(context)

    async def _describe_model(self, context: RequestContext) -> Response:
        return json_response(model_metadata(self._model_name(context)))

    async def _describe_server(self, _context: RequestContext) -> Response:
        return json_response(self._server)

    def _model_name(self, context: RequestContext) -> str:
        name: str = context.path_params["name"]
        self._model.catalog.adapter(name)
        if context.path_params.get("version", VERSION) != VERSION:
            raise RequestError(f"the model's only version is {VERSION}", status=404)
        return name
