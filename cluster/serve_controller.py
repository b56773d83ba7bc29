"""What Serve has no setting for. Serve calls `prepare` in its controller, before anything else."""

from functools import partial
from typing import Any

from ray.serve._private import haproxy

# From a connection's opening, or a later request's first byte, to the end of the headers.
HEADER_TIMEOUT_S = 30


def prepare() -> None:
    _limit_time_for_headers()


def _limit_time_for_headers() -> None:
    """Otherwise a client that sends nothing, or a byte now and then, keeps its connection.

    Ray sends an actor's class by value, with the globals that its methods use. So this reaches
    the actor that runs HAProxy on each node, and no other job's process imports Baton.
    """
    module: Any = haproxy
    module.HAProxyConfig = partial(module.HAProxyConfig, timeout_http_request_s=HEADER_TIMEOUT_S)
