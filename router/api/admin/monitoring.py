"""The routes that Prometheus and the status page read."""

import asyncio
import time

import aiohttp
import msgspec
from starlette.responses import Response

from protocol.errors import RequestError
from router.control.interface import ControlPlane
from router.generation.options import Json
from router.http.context import RequestContext
from router.http.endpoint import Handler, Operation
from router.http.responses import json_response
from router.observability.metrics.activity import describe_activity
from router.observability.metrics.exposition import CONTENT_TYPE, Exposition
from router.observability.metrics.history import KEPT_S, SUMMARY_S, History, Recent
from router.observability.page.page import status_page

_HISTORY_PATH = "/history"
_PEER_TIMEOUT_S = 2


class MonitoringRoutes:
    def __init__(
        self,
        exposition: Exposition,
        history: History,
        control_plane: ControlPlane,
        *,
        metrics_need_admin: bool,
    ) -> None:
        self._exposition = exposition
        self._history = history
        self._control_plane = control_plane
        self._scrape = Operation(
            "GET",
            "/metrics",
            "The metrics of the router that answers",
            self._metrics,
            access="admin" if metrics_need_admin else "anyone",
            media_types=("text/plain",),
        )

    def operations(self) -> list[Operation]:
        return [
            self._scrape,
            _for_admins("/metrics/targets", "Every router, for Prometheus", self._targets),
            _for_admins("/v1/cluster/activity", "Recent rates and latencies", self._activity),
            # It holds no data, and asks for a key to get some.
            Operation(
                "GET",
                "/status",
                "The status page",
                _page,
                access="anyone",
                media_types=("text/html",),
            ),
            Operation(
                "GET",
                "/",
                "Redirects to the status page",
                _redirect_to_page,
                access="anyone",
                media_types=("text/html",),
            ),
        ]

    def metrics_server_operations(self) -> list[Operation]:
        """For the port that leads to this router and no other."""
        return [self._scrape, _for_admins(_HISTORY_PATH, "For other routers", self._own_history)]

    async def _metrics(self, _context: RequestContext) -> Response:
        return Response(await self._exposition.render(), media_type=CONTENT_TYPE)

    async def _targets(self, _context: RequestContext) -> Response:
        return json_response(
            [
                {"targets": [each["metrics_address"]], "labels": {"router": each["id"]}}
                for each in await self._control_plane.routers()
                if "metrics_address" in each
            ]
        )

    async def _own_history(self, context: RequestContext) -> Response:
        return json_response(self._history.recent(_seconds(context)))

    async def _activity(self, context: RequestContext) -> Response:
        seconds, routers = _seconds(context), await self._control_plane.routers()
        # All routers know the same tenants, so the caller's key opens the others too.
        key = context.headers.get("authorization", "") if context.tenant_name else ""
        async with aiohttp.ClientSession(
            headers={"Authorization": key}, timeout=aiohttp.ClientTimeout(total=_PEER_TIMEOUT_S)
        ) as session:
            answers = await asyncio.gather(*(_ask(session, each, seconds) for each in routers))
        silent = [each["id"] for each, answer in zip(routers, answers, strict=True) if not answer]
        histories = [answer for answer in answers if answer]
        # Ten minutes of several routers take tens of milliseconds to add up.
        activity = await asyncio.to_thread(describe_activity, histories, time.time())
        return json_response(activity | {"silent_routers": silent})


def _for_admins(path: str, summary: str, handler: Handler) -> Operation:
    return Operation("GET", path, summary, handler, access="admin")


async def _page(_context: RequestContext) -> Response:
    html, policy = status_page()
    return Response(html, headers={"content-security-policy": policy}, media_type="text/html")


async def _redirect_to_page(_context: RequestContext) -> Response:
    # The location is relative, for the sake of a proxy that adds a prefix. The body is for curl.
    body = "This is Baton. The status page is at /status, and /openapi.json lists the routes.\n"
    return Response(body, 307, {"location": "status"}, media_type="text/plain")


def _seconds(context: RequestContext) -> int:
    text = context.query_params.get("seconds", str(SUMMARY_S))
    if not (text.isdecimal() and len(text) < 9 and SUMMARY_S <= int(text) <= KEPT_S):
        message = f"seconds must be a whole number from {SUMMARY_S} to {KEPT_S}"
        raise RequestError(message, param="seconds")
    return int(text)


async def _ask(session: aiohttp.ClientSession, router: Json, seconds: int) -> Recent | None:
    if "metrics_address" not in router:
        return None
    url = f"http://{router['metrics_address']}{_HISTORY_PATH}?seconds={seconds}"
    try:
        async with session.get(url, allow_redirects=False, raise_for_status=True) as response:
            return msgspec.json.decode(await response.read(), type=Recent)
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
        return None
