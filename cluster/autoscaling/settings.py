"""The `autoscaling` section of the configuration file."""

from typing import Annotated

import msgspec

from protocol.settings import PositiveFloat, Settings


class AutoscalingSettings(Settings, frozen=True):
    max_gpus: PositiveFloat | None = None
    downscale_delay_s: PositiveFloat = 120
    # How full workers are meant to be. The rest is for bursts, and for growth while others load.
    target_utilization: Annotated[float, msgspec.Meta(ge=0.1, le=1)] = 0.8
