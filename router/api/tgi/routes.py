"""TGI's routes. Its `/health` and `/v1/chat/completions` are the same as vLLM's."""

from functools import partial

from starlette.responses import Response

from protocol.errors import RequestError
from protocol.worker_pb2 import FEATURE_LOGPROBS
from router.api.openapi import baton_version
from router.api.tgi.body import TgiBody, TgiParameters, as_completion
from router.api.tgi.reply import TgiFormat, tgi_error
from router.generation.budget import Claim
from router.generation.options import MAX_STOP_STRINGS
from router.generation.request import CompletionRequest
from router.http.context import RequestContext
from router.http.endpoint import JSON_OR_EVENTS, Handler, Operation
from router.http.handlers import Handlers
from router.http.responses import json_response
from router.model_directory import ModelDirectory

# For errors: TGI's names for a completion's parameters.
_RENAMED = {"structured_outputs": "grammar", "echo": "decoder_input_details"}


class TgiRoutes:
    def __init__(self, models: ModelDirectory, handlers: Handlers) -> None:
        self._models = models
        self._handlers = handlers

    def operations(self) -> list[Operation]:
        post = partial(Operation, "POST", body=TgiBody, error_format=tgi_error)
        events = ("text/event-stream",)
        return [
            post("/generate", "Complete a text", self._handler(False)),
            post("/generate_stream", "Stream it", self._handler(True), media_types=events),
            post("/", "Either, by `stream`", self._handler(None), media_types=JSON_OR_EVENTS),
            Operation("GET", "/info", "Describe the model", self._info, error_format=tgi_error),
        ]

    def _handler(self, stream: bool | None) -> Handler:
        """With None, the body says whether to stream."""
        generate = self._handlers.generating(TgiBody, partial(self._generate, stream=stream))

        async def handle(context: RequestContext) -> Response | None:
            try:
                return await generate(context)
            except RequestError as error:
                if error.status == 400:
                    # This is TGI's status for a request that is not valid.
                    error.status = 422
                if (ours := error.param) in _RENAMED:
                    error.args = (_renamed(str(error), ours),)
                raise

        return handle

    def _generate(
        self, body: TgiBody, context: RequestContext, claim: Claim, *, stream: bool | None
    ) -> TgiFormat:
        parameters = body.parameters or TgiParameters()
        # The model comes first, because what the completion asks for depends on its workers.
        named = CompletionRequest(model=parameters.adapter_id or body.model, prompt=body.inputs)
        model = self._models.route(named, context)
        completion = as_completion(
            body.inputs,
            parameters,
            stream=bool(body.stream) if stream is None else stream,
            has_logprobs=model.catalog.all_workers_have(FEATURE_LOGPROBS),
        )
        completion.model = named.model
        generation = model.generate(completion, context.tenant, claim)
        return TgiFormat(generation, body.inputs, parameters, in_list=stream is None)

    async def _info(self, context: RequestContext) -> Response:
        described = self._models.describe(context.query_params.get("model", ""), context.tenant)
        return json_response(
            {
                "model_id": described["id"],
                "model_pipeline_tag": "text-generation",
                "max_input_tokens": described["max_model_len"] - 1,
                "max_total_tokens": described["max_model_len"],
                "max_stop_sequences": MAX_STOP_STRINGS,
                "max_best_of": 1,
                "router": "baton",
                "version": baton_version(),
            }
        )


def _renamed(message: str, ours: str) -> str:
    theirs = _RENAMED[ours]
    return message.replace(ours, theirs, 1) if ours in message else f"{theirs}: {message}"
