"""Every private name of gRPC that Baton relies on. A test keeps them out of other modules."""

import pkgutil
from importlib.metadata import version
from typing import Any

from protocol.errors import SetupError

_ASYNC_SERVER = "grpc.aio._server.Server"


def async_server_class(purpose: str) -> Any:
    """The class behind `grpc.aio.server()`. `purpose` completes the sentence "Baton cannot ..."."""
    try:
        pkgutil.resolve_name(f"{_ASYNC_SERVER}.add_insecure_port")
    except (ImportError, AttributeError):
        raise SetupError(
            f"Baton cannot {purpose} with grpcio {version('grpcio')}, because "
            f"{_ASYNC_SERVER}.add_insecure_port is missing. Install an earlier release of grpcio"
        ) from None
    return pkgutil.resolve_name(_ASYNC_SERVER)
