"""The keys of the configuration that name files, which the nodes must have too."""

import os
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from msgspec.structs import replace

from cluster.config.profiles import shipped_profiles
from cluster.config.schema import Config
from cluster.config.template_file import is_template_text
from cluster.config.trusted_keys import is_key_text
from worker.settings import PoolSettings

# Given a key and its path on this machine, the path on the nodes.
Move = Callable[[str, str], str]


def move_paths(config: Config, move: Move) -> Config:
    """All but the TLS files, which are secret and so travel in ways of their own."""
    return config.map_models(lambda model: _move_model_paths(model, move))


def _move_model_paths(config: Config, move: Move) -> Config:
    def folder_or_hub_id(key: str, name: str) -> str:
        is_path = name.startswith((".", "/", "~")) or os.path.lexists(name)
        return move(key, name) if is_path else name

    def profile(key: str, name: str | None) -> str | None:
        return move(key, name) if name and name not in shipped_profiles() else name

    def template(value: str | None) -> str | None:
        return move("chat_template", value) if value and not is_template_text(value) else value

    def moved(key: str, pool: PoolSettings) -> PoolSettings:
        speculation = pool.speculation
        if speculation and speculation.model:
            draft = folder_or_hub_id(f"{key}.speculation.model", speculation.model)
            speculation = replace(speculation, model=draft)
        return replace(
            pool,
            profile=profile(f"{key}.profile", pool.profile),
            engine_dir=pool.engine_dir and move(f"{key}.engine_dir", pool.engine_dir),
            speculation=speculation,
            adapters={
                name: folder_or_hub_id(f"{key}.adapters.{name}", source)
                for name, source in pool.adapters.items()
            },
        )

    model = folder_or_hub_id("model", config.model)
    return replace(
        config,
        model=model,
        tokenizer=config.tokenizer and folder_or_hub_id("tokenizer", config.tokenizer),
        chat_template=template(config.chat_template),
        trusted_keys=tuple(
            key if is_key_text(key) else move("trusted_keys", key) for key in config.trusted_keys
        ),
        # Clients go on asking for it by the name in the file.
        served_name=config.served_name or (None if model == config.model else config.model),
        pools={name: moved(f"pools.{name}", pool) for name, pool in config.pools.items()},
        sim=replace(config.sim, profile=profile("sim.profile", config.sim.profile)),
    )


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)
