"""The `telemetry` section of the configuration file."""

import re
from typing import Annotated, Literal

import msgspec

from protocol.settings import Settings

_HTTP_URL = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII)


class TelemetrySettings(Settings, frozen=True):
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    # Each router takes the first free port from this one up, on its node's address. 0: any port.
    metrics_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 9470
    # Where spans go, as OTLP over HTTP. None: there is no tracing.
    otlp_endpoint: str | None = None
    # Of the requests that bring no `traceparent`. Those that do follow their caller's choice.
    trace_sample_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1

    def __post_init__(self) -> None:
        if self.otlp_endpoint is not None and not _HTTP_URL.fullmatch(self.otlp_endpoint):
            # Not shown, as it may hold a password.
            raise ValueError("otlp_endpoint must be a URL such as http://collector:4318")
