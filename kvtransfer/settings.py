"""The `transfer` section of the configuration file."""

from typing import Literal

from protocol.settings import PositiveFloat, Settings

Backend = Literal["UCX", "LIBFABRIC"]
DEFAULT_BACKEND: Backend = "UCX"


class TransferSettings(Settings, frozen=True):
    # auto: NIXL where both workers have it, else gRPC.
    transport: Literal["auto", "nixl", "grpc"] = "auto"
    # The NIXL plugin that moves the bytes. LIBFABRIC is for AWS's EFA.
    backend: Backend = DEFAULT_BACKEND
    # How long a prompt's KV waits for its reader.
    lease_s: PositiveFloat = 60
    # How long a reader waits for it before computing it instead.
    timeout_s: PositiveFloat = 30

    def __post_init__(self) -> None:
        if self.transport == "grpc" and self.backend != DEFAULT_BACKEND:
            raise ValueError(
                f"backend {self.backend} is one of NIXL's, but transport grpc does not use NIXL: "
                "remove one of the two keys"
            )

    @property
    def nixl_required_by(self) -> str | None:
        """The setting that forbids a worker to start without NIXL, in words for an error."""
        if self.backend != DEFAULT_BACKEND:
            return f"transfer.backend is {self.backend}"
        return "transfer.transport is nixl" if self.transport == "nixl" else None
