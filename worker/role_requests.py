"""How a worker of a `role: auto` pool learns that the scaling policy wants it in another role.

The request comes through the registry and not through a router, so that routers cannot disagree.
"""

import asyncio
from collections.abc import Mapping

import msgspec

from protocol.logs import log
from protocol.registry import Registry
from worker.role import Role
from worker.settings import RoleName
from worker.worker import Worker

_POLL_S = 0.5


async def follow_role_requests(
    registry: Registry, worker: Worker, roles: Mapping[RoleName, Role]
) -> None:
    """Until it is cancelled. While the registry is out of reach, the worker keeps its role."""
    while True:
        try:
            text = await asyncio.to_thread(registry.notice, "roles")
            requested = msgspec.json.decode(text or b"{}", type=dict[str, RoleName])
            if role := requested.get(worker.hello.worker_id):
                worker.change_role(roles[role])
        except ConnectionError as error:
            log.debug("%s", error)
        except Exception:
            log.exception("could not process a request to change role")
        await asyncio.sleep(_POLL_S)
