"""Imports TensorRT-LLM, and finds out what this release can do by looking at it."""

import dataclasses
import importlib
import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from protocol.errors import SetupError
from worker.engines.external.errors import one_line
from worker.engines.trtllm.definition import INSTALL_HINT
from worker.engines.trtllm.mpi import mpi_environment


@dataclass(frozen=True)
class Library:
    # The module `tensorrt_llm.llmapi`.
    api: Any
    version: str
    sampling_fields: frozenset[str]
    hand_off_fields: frozenset[str]
    # Older samplers accept penalties, seeds and min_p, and ignore them.
    applies_penalties: bool
    applies_seeds: bool
    applies_min_p: bool
    takes_priority: bool

    @classmethod
    def load(cls) -> Self:
        """Blocks for up to a minute."""
        # Newer releases report usage to NVIDIA unless told not to.
        os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
        os.environ.update(mpi_environment())
        try:
            package = importlib.import_module("tensorrt_llm")
            api = importlib.import_module("tensorrt_llm.llmapi")
        except (ImportError, OSError, RuntimeError) as error:
            raise SetupError(
                f"TensorRT-LLM is installed but does not import ({one_line(error)}): {INSTALL_HINT}"
            ) from error
        if "kv_transfer_timeout_ms" not in api.CacheTransceiverConfig.model_fields:
            raise SetupError(
                f"TensorRT-LLM {package.__version__} never frees KV that no decode worker reads: "
                "install 1.2.1 or later"
            )
        sampler = Path(package.__path__[0]) / "_torch" / "pyexecutor" / "sampler"
        return cls(
            api=api,
            version=package.__version__,
            sampling_fields=_field_names(api.SamplingParams),
            hand_off_fields=_field_names(api.DisaggregatedParams),
            applies_penalties=(sampler / "penalties.py").exists(),
            applies_seeds=(sampler / "seed_manager.py").exists(),
            applies_min_p=_weighs_min_p(api.SamplingParams),
            takes_priority="priority" in inspect.signature(api.LLM.generate_async).parameters,
        )

    @property
    def request_errors(self) -> tuple[type[Exception], ...]:
        """What a request that is at fault raises when it is submitted."""
        return ValueError, TypeError, NotImplementedError, self.api.RequestError

    def llm_class(self, *, built: bool) -> Any:
        if not built:
            return self.api.LLM
        try:
            return importlib.import_module("tensorrt_llm._tensorrt_engine").LLM
        except ImportError:
            raise SetupError(
                f"engine_dir: TensorRT-LLM {self.version} no longer loads folders from "
                "trtllm-build; remove the key to serve the checkpoint itself"
            ) from None

    def on_rank(self, rank: int) -> Any:
        """The scheduling parameters that keep a request on one rank of data-parallel attention."""
        module = importlib.import_module("tensorrt_llm.scheduling_params")
        return module.SchedulingParams(attention_dp_rank=rank, attention_dp_relax=False)

    def logprob(self, value: float, rank: int | None) -> Any:
        return importlib.import_module("tensorrt_llm.executor.result").Logprob(value, rank)


def _weighs_min_p(sampling_params: Any) -> bool:
    """Every release has the field. Those that apply it also ask whether it makes a draw greedy."""
    implies_greedy = getattr(sampling_params, "params_imply_greedy_decoding", None)
    return implies_greedy is not None and "min_p" in inspect.signature(implies_greedy).parameters


def _field_names(cls: Any) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(cls))
