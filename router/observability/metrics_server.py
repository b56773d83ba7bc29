"""A port that leads to one router. The API's port leads to whichever the balancer picks."""

import errno
import socket

from starlette.types import ASGIApp

from protocol.errors import SetupError
from router.http.uvicorn_compat import BackgroundServer

# More than the routers of one node, old and new ones together. A firewall can open just these.
PORTS_TRIED = 30


class MetricsServer:
    def __init__(self, app: ASGIApp) -> None:
        self._server = BackgroundServer(app)

    async def open(self, host: str, first_port: int) -> str:
        """Returns its address."""
        listener = _listen(host, first_port)
        await self._server.start(listener)
        port = listener.getsockname()[1]
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def close(self) -> None:
        self._server.close()


def _listen(host: str, first_port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = range(first_port, min(first_port + PORTS_TRIED, 1 << 16)) if first_port else [0]
    for port in ports:
        try:
            return socket.create_server((host, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                reason = errno.errorcode.get(error.errno or 0, error)
                message = f"telemetry.metrics_port: cannot listen on {host} port {port} ({reason})"
                raise SetupError(message) from None
    raise SetupError(f"telemetry.metrics_port: ports {ports[0]} to {ports[-1]} are all in use")
