"""Whole HTTP responses."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from protocol.errors import RequestError
from router.api.formats import Json, error_body

ErrorFormat = Callable[[RequestError], Json]
_encode = msgspec.json.Encoder().encode


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


def error_response(error: RequestError, error_format: ErrorFormat = error_body) -> Response:
    headers = {}
    if error.status in (429, 503):
        headers["retry-after"] = str(max(1, math.ceil(error.retry_after_s)))
    elif error.status == 401:
        headers["www-authenticate"] = "Bearer"
    return json_response(error_format(error), error.status, headers)
