"""Finds the timing profile that a configuration names."""

import json
from importlib.resources import files
from pathlib import Path

import msgspec

from cluster.config.file import convert, read_yaml
from cluster.config.schema import Config
from protocol.errors import SetupError
from worker.engines.sim.profile import Profile
from worker.settings import PoolSettings

_SHIPPED = Path(str(files("worker.engines.sim"))) / "profiles"


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read_profile(name: str) -> Profile:
    """A shipped profile's name, or a file's path."""
    path = _SHIPPED / f"{name}.json" if name in shipped_profiles() else Path(name).expanduser()
    if not path.exists():
        shipped = ", ".join(shipped_profiles())
        raise SetupError(f"the profile {name!r} is neither a file nor one of: {shipped}")
    document = read_yaml(path)
    try:
        return convert(document, Profile)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def format_profile(profile: Profile) -> str:
    """JSON, with a key on each line."""
    fields = msgspec.structs.asdict(profile)
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def pool_profile(config: Config, pool: PoolSettings) -> Profile | None:
    name = pool.profile or config.sim.profile
    return read_profile(name) if name else None


def with_absolute_profiles(config: Config) -> Config:
    """For a process with another working folder."""

    def absolute(name: str | None) -> str | None:
        is_file = name and name not in shipped_profiles()
        return str(Path(str(name)).expanduser().resolve()) if is_file else name

    replace = msgspec.structs.replace
    pools = {name: replace(p, profile=absolute(p.profile)) for name, p in config.pools.items()}
    return replace(
        config, pools=pools, sim=replace(config.sim, profile=absolute(config.sim.profile))
    )
