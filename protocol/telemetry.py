"""The `telemetry` section of the configuration file."""

import re
from typing import Annotated, Literal

import msgspec

from protocol.settings import Settings

_HTTP_URL = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)


class TelemetrySettings(Settings, frozen=True):
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # Each router serves metrics on its node's address, on the first free port from this one up.
    # With 0, the system picks a port.
    metrics_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 9470
    # The collector that receives spans, as OTLP over HTTP. Without one, tracing is off.
    otlp_endpoint: str | None = None
    # The share of requests without a `traceparent` header that are traced. A request with that
    # header follows its caller's sampling decision.
    trace_sample_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1

    def __post_init__(self) -> None:
        if self.otlp_endpoint is not None and not _HTTP_URL.fullmatch(self.otlp_endpoint):
            # The value is left out of the message, because it may contain a password.
            raise ValueError(
                "otlp_endpoint must be a URL such as http://collector:4318, "
                "without a user name, password or query string"
            )
