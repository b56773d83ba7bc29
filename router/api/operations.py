"""The table of every route. A protocol adds its routes with one line here."""

from router.api.admin.monitoring import MonitoringRoutes
from router.api.admin.status import StatusRoutes
from router.api.admin.workers import WorkerRoutes
from router.api.anthropic.routes import AnthropicRoutes
from router.api.openai.routes import OpenAiRoutes
from router.api.openai.tokenize import TokenizeRoutes
from router.api.openapi import with_openapi
from router.api.responses.routes import ResponsesRoutes
from router.api.tgi.routes import TgiRoutes
from router.api.triton.routes import TritonRoutes
from router.http.endpoint import Operation
from router.http.handlers import Handlers
from router.model_directory import ModelDirectory


def all_operations(
    models: ModelDirectory, handlers: Handlers, status: StatusRoutes, monitoring: MonitoringRoutes
) -> list[Operation]:
    # They are tried in order, so the busiest go first.
    return with_openapi(
        [
            *OpenAiRoutes(models, handlers).operations(),
            *ResponsesRoutes(models, handlers).operations(),
            *AnthropicRoutes(models, handlers).operations(),
            *TritonRoutes(models, handlers, status).operations(),
            *TgiRoutes(models, handlers).operations(),
            *TokenizeRoutes(models, handlers).operations(),
            *status.operations(),
            *WorkerRoutes(models).operations(),
            *monitoring.operations(),
        ]
    )
