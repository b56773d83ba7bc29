"""The table of every route. A protocol adds its routes with one line here."""

from router.api.admin.monitoring import MonitoringRoutes
from router.api.admin.status import StatusRoutes
from router.api.anthropic.routes import AnthropicRoutes
from router.api.openai.routes import OpenAiRoutes
from router.api.openai.tokenize import TokenizeRoutes
from router.api.openapi import with_openapi
from router.api.responses.routes import ResponsesRoutes
from router.api.tgi.routes import TgiRoutes
from router.api.triton.routes import TritonRoutes
from router.http.endpoint import Operation
from router.http.handlers import Handlers
from router.served_model import ServedModel


def all_operations(
    model: ServedModel, handlers: Handlers, status: StatusRoutes, monitoring: MonitoringRoutes
) -> list[Operation]:
    # They are tried in order, so the busiest go first.
    return with_openapi(
        [
            *OpenAiRoutes(model, handlers).operations(),
            *ResponsesRoutes(model, handlers).operations(),
            *AnthropicRoutes(model, handlers).operations(),
            *TritonRoutes(model, handlers, status).operations(),
            *TgiRoutes(model, handlers).operations(),
            *TokenizeRoutes(model, handlers).operations(),
            *status.operations(),
            *monitoring.operations(),
        ]
    )
