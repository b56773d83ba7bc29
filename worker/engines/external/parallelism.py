"""Checks that a model can be split over GPUs in the way that a pool asks."""

from protocol.errors import SetupError
from worker.engines.external.checkpoint import CheckpointInfo
from worker.settings import PoolSettings


def check_parallelism(pool: PoolSettings, model: CheckpointInfo, *, splits_heads: bool) -> None:
    degree = pool.tensor_parallel
    if splits_heads and model.heads % degree:
        raise SetupError(
            f"tensor_parallel ({degree}) does not divide the model's {model.heads} heads"
        )
    if splits_heads and model.kv_heads % degree and degree % model.kv_heads:
        raise SetupError(
            f"tensor_parallel ({degree}) does not divide the model's {model.kv_heads} KV heads"
        )
    if pool.pipeline_parallel > model.layers:
        raise SetupError(
            f"pipeline_parallel ({pool.pipeline_parallel}) exceeds "
            f"the model's {model.layers} layers"
        )
    if pool.expert_parallel > 1 and not model.experts:
        raise SetupError("expert_parallel needs a mixture-of-experts model")
    if model.experts % pool.expert_parallel:
        raise SetupError(
            f"expert_parallel ({pool.expert_parallel}) does not divide "
            f"the model's {model.experts} experts"
        )
