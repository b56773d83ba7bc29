"""One HTTP request on its way through the router."""

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from protocol.errors import RequestError
from router.tenants.tenant import Tenant
from router.tenants.usage import Usage


class Call(Request):
    # Set before the handler runs, on every route that needs a key.
    tenant: Tenant

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        self.send = send
        self.tenant_name = ""
        # Once it is true, an error can no longer be an HTTP status.
        self.responding = False
        self.error: RequestError | None = None
        self.usage: Usage | None = None
