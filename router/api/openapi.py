"""The OpenAPI document, drawn from the table of routes and the types that parse their bodies."""

import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

import msgspec
from starlette.responses import Response

from router.generation.options import Json
from router.http.context import RequestContext
from router.http.endpoint import Operation
from router.http.responses import json_response


def baton_version() -> str:
    try:
        return version("baton-serve")
    except PackageNotFoundError:
        return "unknown"


def with_openapi(operations: Sequence[Operation]) -> list[Operation]:
    """Adds the route that describes them all."""

    async def describe(_context: RequestContext) -> Response:
        return json_response(document)

    own = Operation("GET", "/openapi.json", "This document", describe, access="anyone")
    document = _document([*operations, own])
    return [*operations, own]


def _document(operations: Sequence[Operation]) -> Json:
    # A GET of the root only redirects a browser, so it is no part of the API.
    operations = [each for each in operations if (each.method, each.path) != ("GET", "/")]
    bodies = list(dict.fromkeys(each.body for each in operations if each.body))
    references, schemas = msgspec.json.schema_components(
        bodies, ref_template="#/components/schemas/{name}"
    )
    schema_of = dict(zip(bodies, references, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": baton_version()},
        "paths": {
            each.template: {each.method.lower(): _describe(each, schema_of)} for each in operations
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schema_of: dict[type, Json]) -> Json:
    an_object = {"application/json": {"schema": {"type": "object"}}}
    content = {each: an_object.get(each, {}) for each in operation.media_types}
    described: Json = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", operation.template)
        ],
        "responses": {
            "200": {"description": "Success.", "content": content},
            "default": {"description": "The key `error` says what is wrong.", "content": an_object},
        },
        "security": [] if operation.access == "anyone" else [{"key": []}],
    }
    if operation.body is not None:
        body = {"application/json": {"schema": schema_of[operation.body]}}
        described["requestBody"] = {"required": True, "content": body}
    return described
