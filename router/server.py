"""A whole router, as an ASGI application. It knows nothing of Ray."""

import os
import random
import time

from protocol.rpc import Access
from protocol.stream import RouterEnd
from router.api.app import Api
from router.api.formats import Json
from router.api.status import StatusRoutes
from router.connections import Connections
from router.control_plane import ControlPlane
from router.dispatcher import Dispatcher
from router.settings import RouterSpec
from router.text.codec import Codec


class RouterServer:
    def __init__(self, spec: RouterSpec, access: Access, control_plane: ControlPlane) -> None:
        self.dispatcher = Dispatcher(spec, time.monotonic, random.Random())
        self.connections = Connections(self.dispatcher, lambda address: RouterEnd(address, access))
        status = StatusRoutes(spec, self.dispatcher, control_plane)
        self.app = Api(spec, Codec(spec.model.folder()), self.dispatcher, status).app

    async def start(self, router_id: str, node: str) -> Json:
        """Returns what other routers are to list of this one."""
        return {"id": router_id, "node": node, "pid": os.getpid()}

    async def close(self) -> None:
        await self.connections.close()
