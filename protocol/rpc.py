"""gRPC servers and channels that only holders of the cluster's secret can use."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

_SECRET_KEY = "baton-secret"
# The largest message is one KV block: 512 tokens of a large model without grouped heads.
_MAX_MESSAGE_BYTES = 1 << 30
_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    # Workers talk to each other directly, whatever http_proxy says.
    ("grpc.enable_http_proxy", 0),
    # A channel made after a failure must not inherit the old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.so_reuseport", 0),
]

Metadata = tuple[tuple[str, str], ...]


def credentials(secret: str) -> Metadata:
    """What every call must carry."""
    # A digest, because gRPC metadata takes printable ASCII only and a secret may be anything.
    return ((_SECRET_KEY, hashlib.sha256(secret.encode()).hexdigest()),)


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_OPTIONS)


def create_server(host: str, secret: str) -> tuple[grpc.aio.Server, str]:
    """A server on a free port of `host`, not yet started, and its address."""
    server = grpc.aio.server(interceptors=[_RequireSecret(secret)], options=_OPTIONS)
    host = f"[{host}]" if ":" in host else host
    return server, f"{host}:{server.add_insecure_port(f'{host}:0')}"


class _RequireSecret(grpc.aio.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._expected = dict(credentials(secret))[_SECRET_KEY].encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        offered = dict(handler_call_details.invocation_metadata or ()).get(_SECRET_KEY, "")
        if hmac.compare_digest(str(offered).encode(), self._expected):
            return await continuation(handler_call_details)
        # A streaming handler runs before any of the caller's messages is read.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing cluster secret")
