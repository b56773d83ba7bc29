"""One HTTP request on its way through the router."""

import time

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from protocol.errors import RequestError
from router.generation.generation import Generation
from router.served_model import ServedModel
from router.tenants.tenant import Tenant

_MAX_ID_CHARS = 128


class RequestContext(Request):
    # Set before the handler runs, on every route that needs a key.
    tenant: Tenant

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        self.send = send
        # Reversed, so that the first of a repeated header counts.
        self._raw_headers: dict[bytes, bytes] = dict(reversed(scope["headers"]))
        self.arrived_s = time.monotonic()
        self.tenant_name = ""
        # Once it is true, an error can no longer be an HTTP status.
        self.responding = False
        self.error: RequestError | None = None
        # The model that it went to, and the name under `traffic` that led there, if any.
        self.model: ServedModel | None = None
        self.traffic_name = ""
        # Once it has been started. The endpoint closes it.
        self.generation: Generation | None = None

    def header(self, name: bytes) -> str | None:
        """As `headers.get`, which raises and catches an error for each that is absent."""
        value = self._raw_headers.get(name)
        return None if value is None else str(value, "latin-1")

    async def wait_for_disconnect(self) -> None:
        """Only once the body has been read."""
        while (await self.receive())["type"] != "http.disconnect":
            pass

    @property
    def session_id(self) -> str | None:
        """Names the request's conversation, for a name that is split between models."""
        return self.header(b"x-session-id")

    @property
    def routing_headers(self) -> list[tuple[bytes, bytes]]:
        """Names the side of a split, since errors and TGI's replies have no field for it."""
        if self.model is None or not self.traffic_name:
            return []
        return [(b"x-baton-model", self.model.name.encode())]

    @property
    def request_id(self) -> str:
        """The caller's to choose, so only logs and traces use it. One is made up if need be."""
        return (self.header(b"x-request-id") or "")[:_MAX_ID_CHARS]
