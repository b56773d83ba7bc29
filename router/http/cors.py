"""Lets the web pages of the origins in `api.cors_origins` call the API from a browser."""

import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def allowing_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """With no origins this is `app` itself, so that the feature costs nothing unless it is used."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=[_as_browsers_send_it(origin) for origin in origins],
        allow_methods=("GET", "HEAD", "POST"),
        # SDKs add headers of their own, and read Retry-After and X-Request-Id.
        allow_headers=("*",),
        expose_headers=("*",),
    )


def _as_browsers_send_it(origin: str) -> str:
    return _DEFAULT_PORT.sub(r"\1\2", origin.lower().removesuffix("/"))
