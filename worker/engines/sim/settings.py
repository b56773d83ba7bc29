"""The `sim` section of the configuration file."""

from typing import Annotated

import msgspec

from protocol.settings import PositiveFloat, Settings


class SimSettings(Settings, frozen=True):
    step_ms: Annotated[float, msgspec.Meta(ge=0)] = 7
    prefill_tokens_per_s: PositiveFloat = 45_000
