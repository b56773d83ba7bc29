"""The admin routes that change the cluster."""

from urllib.parse import urlsplit

from starlette.responses import Response

from protocol.errors import RequestError
from protocol.logs import log
from protocol.worker_pb2 import Command
from router.http.context import RequestContext
from router.http.endpoint import Operation
from router.http.responses import json_response
from router.model_directory import ModelDirectory
from router.tenants.directory import is_loopback


class WorkerRoutes:
    def __init__(self, models: ModelDirectory) -> None:
        self._models = models

    def operations(self) -> list[Operation]:
        path = "/v1/cluster/workers/{id}/drain"
        return [Operation("POST", path, "Drain and replace a worker", self._drain, access="admin")]

    async def _drain(self, context: RequestContext) -> Response:
        check_may_change(context, self._models.spec.shared.settings.host)
        worker_id = context.path_params["id"]
        model = next((each for each in self._models if worker_id in each.dispatcher.workers), None)
        if model is None:
            message = f"there is no worker {worker_id[:100]!r}; `baton status` lists the workers"
            raise RequestError(message, status=404, code="worker_not_found")
        worker = model.dispatcher.workers[worker_id]
        # The ranks of one replica leave together.
        is_last = worker.state == "ready" and len(model.dispatcher.fleet.ready_replicas()) == 1
        if is_last and context.query_params.get("force") != "true":
            is_rank = bool(worker.hello.replica_id)
            only = "part of the only ready replica" if is_rank else "the only ready worker"
            raise RequestError(
                f"{worker_id} is {only} of {model.name}, so new requests would be "
                "refused until its replacement has loaded",
                status=409,
                code="last_worker",
            )
        worker.send(Command(drain=True))
        log.info("%s asked to drain worker %s", context.tenant_name or "a local caller", worker_id)
        return json_response({"id": worker_id, "pool": worker.hello.pool, "model": model.name})


def check_may_change(context: RequestContext, listening_host: str) -> None:
    """The endpoint has checked the web origin, and the admin's key if there are tenants."""
    if context.tenant_name:
        return
    if not is_loopback(listening_host):
        raise _forbidden(
            "with no tenants, this route works only when the API listens on loopback; "
            "add a tenant with `admin: true`, and send its key"
        )
    # A page can point its own domain at this machine, and is then of the same origin.
    if not is_loopback(_host_name(context.header(b"host") or "")):
        raise _forbidden("with no tenants, this route must be called as localhost or 127.0.0.1")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _forbidden(message: str) -> RequestError:
    return RequestError(message, status=403, code="forbidden")
