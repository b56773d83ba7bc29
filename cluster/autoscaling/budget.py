"""Whether the pools' bounds make sense under `autoscaling.max_gpus`."""

from cluster.config.schema import Config
from protocol.errors import SetupError
from worker.engines.registry import required_engine
from worker.settings import PoolSettings


def worker_gpus(config: Config, pool: PoolSettings) -> float:
    """How many GPUs one of the pool's workers takes, on a cluster that has GPUs."""
    if pool.gpus_per_worker is not None:
        return pool.gpus_per_worker
    engine = required_engine(pool.engine or config.engine, pool)
    return 0 if engine.gpu_use == "never" else pool.parallel_gpus


def check_gpu_budget(config: Config) -> None:
    """The maxima may add up to more than the budget: the pools then share it by need."""
    if (budget := config.autoscaling.max_gpus) is None:
        return
    pools = config.deployed_pools()
    least = sum(pool.min_replicas * worker_gpus(config, pool) for pool in pools.values())
    if round(least, 6) > budget:
        raise SetupError(
            f"the pools' min_replicas need {least:g} GPUs, and autoscaling.max_gpus is {budget:g}"
        )
    for name, pool in pools.items():
        if round(most := pool.most_replicas * worker_gpus(config, pool), 6) > budget:
            raise SetupError(
                f"{config.pool_key(name)}.max_replicas needs {most:g} GPUs, "
                f"and autoscaling.max_gpus is {budget:g}"
            )
