"""A whole router, as an ASGI application. It knows nothing of Ray."""

import random
import time
from collections.abc import Awaitable, Callable

from protocol.rpc import Access
from protocol.stream import RouterEnd
from router.api.app import Api
from router.api.formats import Json
from router.api.status import StatusRoutes
from router.connections import Connections
from router.dispatcher import Dispatcher
from router.settings import RouterSpec
from router.text.codec import Codec


class RouterServer:
    def __init__(
        self, spec: RouterSpec, access: Access, list_routers: Callable[[], Awaitable[list[Json]]]
    ) -> None:
        self.dispatcher = Dispatcher(spec, time.monotonic, random.Random())
        self.connections = Connections(self.dispatcher, lambda address: RouterEnd(address, access))
        status = StatusRoutes(self.dispatcher, spec.pools, list_routers)
        self.app = Api(spec, Codec(spec.model.folder()), self.dispatcher, status).app
