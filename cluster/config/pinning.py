"""Makes a configuration mean the same in every process of a cluster, and at any later time."""

from collections.abc import Mapping

from msgspec.structs import replace

from cluster.config.profiles import with_absolute_profiles
from cluster.config.schema import Config
from cluster.config.template_file import read_chat_template
from cluster.config.trusted_keys import read_trusted_keys
from protocol.model import ModelSource
from worker.engines.adapter_files import pin_source
from worker.settings import PoolSettings


def pin(config: Config, sources: Mapping[str, ModelSource]) -> Config:
    """`sources` holds each model's files, by the model's name."""
    https = config.router.https
    return replace(
        config.map_models(lambda model: _pin_model(model, sources[model.main_name])),
        tls=config.tls and config.tls.with_absolute_paths(),
        router=replace(config.router, https=https and https.with_absolute_paths()),
    )


def _pin_model(config: Config, model: ModelSource) -> Config:
    config = with_absolute_profiles(config)
    return replace(
        config,
        model=model.name,
        revision=model.revision or None,
        tokenizer=model.tokenizer.name if model.tokenizer else None,
        tokenizer_revision=(model.tokenizer.revision or None) if model.tokenizer else None,
        # As text, so that the cluster's nodes do not need the files.
        chat_template=read_chat_template(config.chat_template),
        trusted_keys=read_trusted_keys(config.trusted_keys),
        served_name=config.main_name,
        pools={name: _pin_adapters(name, pool) for name, pool in config.pools.items()},
    )


def _pin_adapters(pool_name: str, pool: PoolSettings) -> PoolSettings:
    key = f"pools.{pool_name}.adapters"
    sources = {name: pin_source(source, f"{key}.{name}") for name, source in pool.adapters.items()}
    return replace(pool, adapters=sources)
