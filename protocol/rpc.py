"""gRPC servers and channels that only holders of the cluster's secret can use."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from protocol.errors import SetupError
from protocol.settings import Settings

_SECRET_KEY = "baton-secret"
# The largest message is one KV block: 512 tokens of a large model without grouped heads.
_MAX_MESSAGE_BYTES = 1 << 30
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    # Workers talk to each other directly, whatever http_proxy says.
    ("grpc.enable_http_proxy", 0),
    # A channel made after a failure must not inherit the old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.so_reuseport", 0),
    # A frozen or cut-off peer closes no socket. These end its connections within 20 s.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
]


class TlsSettings(Settings, frozen=True):
    """PEM files, at the same paths on every node. Each side checks the other's certificate."""

    cert_file: str
    key_file: str
    ca_file: str
    # The name in the certificate. Workers come and go, so it cannot hold their addresses.
    server_name: str = "baton"

    def with_absolute_paths(self) -> "TlsSettings":
        files = (self.cert_file, self.key_file, self.ca_file)
        cert_file, key_file, ca_file = (str(Path(name).absolute()) for name in files)
        return TlsSettings(cert_file, key_file, ca_file, self.server_name)

    def check(self) -> None:
        """Raises SetupError for unusable files. gRPC would fail each handshake with no reason."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_verify_locations(self.ca_file)
        except OSError as error:
            raise SetupError(f"tls.ca_file {self.ca_file} is unusable: {error}") from None
        try:
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError as error:
            raise SetupError(f"tls.cert_file and tls.key_file are unusable: {error}") from None


class Access:
    """The credentials with which the cluster's processes call each other."""

    def __init__(self, secret: str, tls: TlsSettings | None = None) -> None:
        # A digest, because gRPC metadata takes printable ASCII only and a secret may be anything.
        self._digest = hashlib.sha256(secret.encode()).hexdigest()
        self._tls = tls
        # Equal throughout the cluster. Unlike the digest, it never crosses the network.
        self.cache_secret = hmac.digest(secret.encode(), b"cache namespaces", "sha256")
        # What every call must carry.
        self.metadata = ((_SECRET_KEY, self._digest),)
        if tls is not None:
            tls.check()
            self._cert, self._key, self._ca = (
                Path(name).read_bytes() for name in (tls.cert_file, tls.key_file, tls.ca_file)
            )

    def open_channel(self, address: str, *, reads_ahead: bool = True) -> grpc.aio.Channel:
        """Without `reads_ahead`, the sender blocks once 64 KiB are unread, and not megabytes."""
        options = [*_OPTIONS, ("grpc.http2.bdp_probe", int(reads_ahead))]
        if self._tls is None:
            return grpc.aio.insecure_channel(address, options=options)
        return grpc.aio.secure_channel(
            address,
            grpc.ssl_channel_credentials(self._ca, self._key, self._cert),
            options=[*options, ("grpc.ssl_target_name_override", self._tls.server_name)],
        )

    def create_server(self, host: str) -> tuple[grpc.aio.Server, str]:
        """A server on a free port of `host`, not yet started, and its address."""
        server = grpc.aio.server(interceptors=[_RequireSecret(self._digest)], options=_OPTIONS)
        host = f"[{host}]" if ":" in host else host
        if self._tls is None:
            return server, f"{host}:{server.add_insecure_port(f'{host}:0')}"
        credentials = grpc.ssl_server_credentials(
            [(self._key, self._cert)], self._ca, require_client_auth=True
        )
        return server, f"{host}:{server.add_secure_port(f'{host}:0', credentials)}"


class _RequireSecret(grpc.aio.ServerInterceptor):
    def __init__(self, digest: str) -> None:
        self._expected = digest.encode()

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
