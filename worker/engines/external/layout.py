"""What two workers of one library must agree on to exchange KV. Their parallelism may differ."""

from collections.abc import Iterable, Mapping

from kvtransfer.settings import DEFAULT_BACKEND
from protocol.logs import log
from protocol.worker_pb2 import KvLayout
from worker.engines.external.checkpoint import CheckpointInfo
from worker.engines.external.engine_args import value_at
from worker.settings import EngineSpec, SpeculationSettings


def library_layout(
    spec: EngineSpec,
    checkpoint: CheckpointInfo,
    details: Mapping[str, str],
    speculation: SpeculationSettings | None,
    shaping_args: Iterable[str],
) -> KvLayout:
    """Each detail is named after the key that sets it, so that a mismatch names the key.

    `speculation` is the pool's, if it changes the KV. `shaping_args` are the paths in
    `engine_args` that do.
    """
    layout = KvLayout(
        engine=spec.name,
        model=spec.model.name,
        revision=spec.model.revision,
        kv_dtype=checkpoint.kv_dtype(spec),
        block_tokens=spec.block_tokens,
        details={"weights": spec.weights, **details},
    )
    if speculation:
        parts = (speculation.method, speculation.model, speculation.draft_tokens)
        layout.details["speculation"] = " ".join(str(part) for part in parts if part)
    for path in shaping_args:
        if (value := value_at(spec.pool.engine_args, path)) is not None:
            layout.details[f"engine_args.{path}"] = str(value)
    return layout


def note_no_transfer(layout: KvLayout, role: str, obstacle: str) -> None:
    """Routers pair only equal layouts, so this keeps them from splitting requests."""
    log.warning("this worker serves requests whole, with no KV transfer: %s", obstacle)
    layout.details["transfers no KV"] = role


def note_nixl_backend(layout: KvLayout, backend: str) -> None:
    if backend != DEFAULT_BACKEND:
        layout.details["transfer.backend"] = backend
