"""Finds the timing profile that a configuration names."""

import json
from importlib.resources import files
from pathlib import Path

import msgspec

from cluster.config.file import convert, read_yaml
from cluster.config.schema import Config
from protocol.errors import SetupError
from worker.engines.sim.profile import FORMAT_2_KEYS, Profile
from worker.settings import PoolSettings

_SHIPPED = Path(str(files("worker.engines.sim"))) / "profiles"


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.json"))


def read_profile(name: str) -> Profile:
    """`name` is the name of a profile that ships with Baton, or the path of a file."""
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
    """The profile as JSON, with one key on each line."""
    fields = msgspec.structs.asdict(profile)
    if profile.format < 2:
        fields = {key: value for key, value in fields.items() if key not in FORMAT_2_KEYS}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def pool_profile(config: Config, pool: PoolSettings) -> Profile | None:
    name = pool.profile or config.sim.profile
    return read_profile(name) if name else None


def with_absolute_profiles(config: Config) -> Config:
    """Makes the paths of profiles absolute, for processes with another working directory."""

    def absolute(name: str | None) -> str | None:
        is_file = name and name not in shipped_profiles()
        return str(Path(str(name)).expanduser().resolve()) if is_file else name

    replace = msgspec.structs.replace
    pools = {name: replace(p, profile=absolute(p.profile)) for name, p in config.pools.items()}
    return replace(
        config, pools=pools, sim=replace(config.sim, profile=absolute(config.sim.profile))
    )
