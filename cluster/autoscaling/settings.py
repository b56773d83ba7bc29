"""The `autoscaling` section of the configuration file."""

from typing import Annotated

import msgspec

from protocol.settings import PositiveFloat, Settings


class AutoscalingSettings(Settings, frozen=True):
    max_gpus: PositiveFloat | None = None
    downscale_delay_s: PositiveFloat = 120
    # The headroom above this absorbs bursts, and growth in load while new workers start.
    target_utilization: Annotated[float, msgspec.Meta(ge=0.1, le=1)] = 0.8
