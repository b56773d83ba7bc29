"""A whole router, as an ASGI application. It knows nothing of Ray."""

import random
from collections.abc import Awaitable, Callable

from protocol.rpc import Access
from router.api.app import Api
from router.api.formats import Json
from router.api.status import StatusRoutes
from router.connections import Connections
from router.dispatcher import Dispatcher
from router.placement import Placement
from router.settings import RouterSpec
from router.text.codec import Codec


class RouterServer:
    def __init__(
        self, spec: RouterSpec, access: Access, list_routers: Callable[[], Awaitable[list[Json]]]
    ) -> None:
        rng = random.Random()
        placement = Placement(spec.settings.policy, spec.settings.split, spec.block_tokens, rng)
        self.dispatcher = Dispatcher(placement, spec.block_tokens, rng)
        self.connections = Connections(self.dispatcher, access)
        status = StatusRoutes(self.dispatcher, list_routers)
        self.app = Api(spec, Codec(spec.model.folder()), self.dispatcher, status).app
