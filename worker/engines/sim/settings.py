"""The `sim` section of the configuration file."""

from typing import Annotated

import msgspec

from protocol.settings import PositiveFloat, Settings
from worker.engines.paged.runner import StepWork


class SimSettings(Settings, frozen=True):
    step_ms: Annotated[float, msgspec.Meta(ge=0)] = 7
    prefill_tokens_per_s: PositiveFloat = 45_000
    # To and from the host tier. A PCIe 4 link carries about this much.
    host_gb_per_s: PositiveFloat = 25
    # A shipped profile's name, or a file that `baton profile` wrote. It replaces the first two.
    profile: str | None = None

    @property
    def expert_fraction(self) -> float:
        """Without a profile, the simulated model is a dense one."""
        return 0

    @property
    def shares_prefixes(self) -> bool:
        """Without a profile, a context takes no time to read, so there is nothing to save."""
        return False

    def step_s(self, work: StepWork) -> float:
        return self.step_ms / 1e3 + work.prefill_tokens / self.prefill_tokens_per_s
