"""The `transfer` section of the configuration file."""

from typing import Literal

from protocol.settings import PositiveFloat, Settings


class TransferSettings(Settings, frozen=True):
    # auto: NIXL where both workers have it, else gRPC.
    transport: Literal["auto", "nixl", "grpc"] = "auto"
    # How long a prompt's KV waits for its reader.
    lease_s: PositiveFloat = 60
    # How long a reader waits for it before computing it instead.
    timeout_s: PositiveFloat = 30
