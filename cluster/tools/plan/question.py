"""What `baton plan` is asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.config.schema import Config
from cluster.tools.plan.advice import Prices
from cluster.tools.plan.data_sheets import DataSheet
from cluster.tools.plan.fleet import DEFAULT_COLD_START_S
from cluster.tools.plan.worker_choices import TENSOR_PARALLEL_DEGREES
from cluster.tools.traffic.traffic import Load, Traffic

# One 400 Gb/s network card for each GPU.
DEFAULT_LINK_GB_PER_S = 50.0


@dataclass(frozen=True)
class Question:
    config: Config
    traffic: Traffic
    # None: the highest rate at which a synthetic workload meets the objectives.
    load: Load | None
    # None: the configuration's own pools.
    gpus: int | None = None
    profiles: Sequence[str] = ()
    links_gb_per_s: Sequence[float] = (DEFAULT_LINK_GB_PER_S,)
    prices: Prices = Prices()  # noqa: RUF009 (frozen)
    # For pools that scale, which they do under a given load.
    cold_start_s: float = DEFAULT_COLD_START_S
    # If there are any, step times are estimated for these, and no profile is read.
    gpu_types: Sequence[DataSheet] = ()
    degrees: Sequence[int] = TENSOR_PARALLEL_DEGREES
    # Whether the user asked for the default model by name.
    states_model: bool = False

    @property
    def names_model(self) -> bool:
        return self.states_model or self.config.model != Config().model
