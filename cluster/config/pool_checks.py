"""The rules that a pool's settings must obey. None of them needs the model's files or a GPU."""

from cluster.config.schema import Config
from protocol.errors import SetupError
from worker.engines.definition import EngineDefinition
from worker.engines.registry import AUTO, engine_definition, engine_names
from worker.settings import PoolSettings, Quantization


def check_pool_settings(config: Config) -> None:
    """Raises SetupError. For a pool whose engine is `auto`, `check_engine_support` is left until
    the engine has been chosen."""
    for name, model in config.by_model().items():
        with config.naming(name):
            _check_model_pools(model)


def check_tenant_models(config: Config) -> None:
    """A misspelt name would lock the tenant out of the model that was meant."""
    names = config.request_names()
    for tenant in config.tenants:
        for name in tenant.models or ():
            if name not in names:
                raise SetupError(
                    f"tenant {tenant.name}: models has {name!r}, which is not served; "
                    f"the names are: {', '.join(sorted(names))}"
                )


def _check_model_pools(config: Config) -> None:
    if config.max_context_tokens:
        check_context_limits(config, config.max_context_tokens)
    adapter_sources: dict[str, str] = {}
    for name, pool in config.deployed_pools().items():
        check_batch_limits(name, pool)
        _check_adapters(config, name, pool, adapter_sources)
        if (engine := pool.engine or config.engine) != AUTO:
            check_engine_support(name, pool, engine_definition(engine), config.quantization)
        if (gpus := pool.gpus_per_worker or 0) > 1 and gpus % 1:
            raise SetupError(f"pools.{name}: gpus_per_worker above 1 must be whole, not {gpus:g}")


def check_context_limits(config: Config, context_tokens: int) -> None:
    """`context_tokens` is the top-level `max_context_tokens`, or else the model's own limit."""
    for name, pool in config.deployed_pools().items():
        if (pool.max_context_tokens or 0) > context_tokens:
            raise SetupError(
                f"pools.{name}: max_context_tokens ({pool.max_context_tokens}) is above "
                f"the {context_tokens} tokens of context that the model is served with"
            )


def check_batch_limits(name: str, pool: PoolSettings) -> None:
    if pool.step_tokens and (pool.max_sequences or 0) > pool.step_tokens:
        raise SetupError(
            f"pools.{name}: max_sequences ({pool.max_sequences}) is above step_tokens "
            f"({pool.step_tokens}): of the running sequences, each needs a token in every step"
        )


def check_engine_support(
    name: str, pool: PoolSettings, engine: EngineDefinition, quantization: Quantization
) -> None:
    """Refuses a setting that the pool's engine would ignore, and names those that honour it."""
    if options := engine.unsupported_options(pool):
        setting, others = options[0], engine_names(lambda each: options[0] in each.options)
    elif (pool.gpus_per_worker or 0) > 1 and not engine.spans_gpus:
        setting, others = "gpus_per_worker above 1", engine_names(lambda each: each.spans_gpus)
    elif quantization != "auto" and engine.needs_weights and not engine.quantizes_weights:
        raise SetupError(
            f"pools.{name}: quantization needs engine: "
            f"{engine_names(lambda each: each.quantizes_weights)}; "
            f"give {engine.name} a checkpoint that is already quantised"
        )
    else:
        return
    raise SetupError(
        f"pools.{name}: {setting} needs engine: {others}, but this pool's engine is {engine.name}"
    )


def _check_adapters(config: Config, name: str, pool: PoolSettings, sources: dict[str, str]) -> None:
    """`sources` holds the adapters of the pools checked so far, and gains this pool's."""
    if config.main_name in pool.adapters:
        raise SetupError(
            f"pools.{name}: an adapter cannot have the name under which the model is served"
        )
    # KV is cached and transferred under an adapter's name, so a name must mean one adapter.
    for adapter, source in pool.adapters.items():
        if sources.setdefault(adapter, source) != source:
            raise SetupError(f"pools.{name}: adapters.{adapter} differs in another pool")
