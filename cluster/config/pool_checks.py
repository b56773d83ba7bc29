"""What is wrong with a configuration's pools on any machine, and with any model."""

from cluster.config.schema import Config
from protocol.errors import SetupError
from worker.settings import EngineName, PoolSettings, Quantization


def check_pool_settings(config: Config) -> None:
    """Raises SetupError. A pool whose engine is `auto` passes if either real engine would do."""
    sources: dict[str, str] = {}
    for name, pool in config.deployed_pools().items():
        engine = pool.engine or config.engine
        if fault := _fault(config, pool) or engine_fault(engine, config.quantization, pool):
            raise SetupError(f"pools.{name}: {fault}")
        # KV is cached and handed off under an adapter's name.
        for adapter, source in pool.adapters.items():
            if sources.setdefault(adapter, source) != source:
                raise SetupError(f"pools.{name}: adapters.{adapter} differs in another pool")


def engine_fault(engine: EngineName, quantization: Quantization, pool: PoolSettings) -> str | None:
    if engine in ("builtin", "sim") and (keys := pool.trtllm_only_keys()):
        return f"{keys[0]} needs engine: trtllm, and this is {engine}"
    if engine == "sim" and (keys := pool.real_engine_keys()):
        return f"{keys[0]} needs engine: builtin or trtllm, and this is sim"
    if engine == "trtllm" and quantization != "auto":
        return "quantization is for builtin; give trtllm a quantised checkpoint"
    if (gpus := pool.gpus_per_worker or 0) > 1 and (engine in ("builtin", "sim") or gpus % 1):
        return "gpus_per_worker above 1 must be whole, and needs engine: trtllm"
    return None


def _fault(config: Config, pool: PoolSettings) -> str | None:
    if (limit := config.max_context_tokens) and (pool.max_context_tokens or 0) > limit:
        return f"max_context_tokens is above the file's {limit}"
    if pool.step_tokens and (pool.max_sequences or 0) > pool.step_tokens:
        return "max_sequences is above its step_tokens; each needs a token"
    if (config.served_name or config.model) in pool.adapters:
        return "an adapter cannot have the name under which the model is served"
    return None
