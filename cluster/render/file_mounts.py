"""What `ray up` copies to the head, and the head to each new node."""

import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace
from packaging.version import Version

from cluster.config.schema import Config
from cluster.render.environment import HUB_TOKEN
from cluster.render.origin import Origin
from cluster.render.paths import is_within, move_paths
from cluster.render.secrets_file import read_secrets
from protocol.errors import SetupError
from router.tenants.keys import key_digests

# Ray is started in this folder on every node, so a path relative to it holds on all of them.
NODE_FOLDER = "~/baton-node"
SECRETS_FILE = "secrets.env"
HUB_TOKEN_FILE = "hub-token"
_RAY_TOKEN_FILE = "~/.ray/auth_token"
# From this release on, `ray up` makes and copies Ray's token itself.
_RAY_SHIPS_TOKEN = Version("2.61")


@dataclass
class FileMounts:
    # Ray's `file_mounts`: a path on the nodes, and its source here.
    mounts: dict[str, str] = field(default_factory=dict)
    # What pip is given on a node. Empty with an image.
    requirement: str = ""
    constraints: str = ""
    notes: list[str] = field(default_factory=list)

    def has(self, name: str) -> bool:
        return f"{NODE_FOLDER}/{name}" in self.mounts

    def add(self, name: str, source: Path) -> str:
        """Returns its path on a node."""
        self.mounts[f"{NODE_FOLDER}/{name}"] = portable(source)
        return f"./{name}"


def pack(config: Config, origin: Origin) -> tuple[FileMounts, Config]:
    """The files to copy, and the configuration rewritten with their paths on the nodes."""
    mounts = FileMounts()
    if not config.deploy.image:
        _add_package(mounts, config, origin)
        if any(model.trusted_keys for model in config.by_model().values()):
            mounts.requirement = _with_extra(mounts.requirement, "signing")
    _add_secrets(mounts, config, origin)
    if Version(origin.ray_version) < _RAY_SHIPS_TOKEN:
        token = Path(_RAY_TOKEN_FILE).expanduser()
        if not token.is_file():
            raise SetupError(f"{_RAY_TOKEN_FILE} is missing: run ray get-auth-token --generate")
        mounts.mounts[_RAY_TOKEN_FILE] = portable(token)
    copied: dict[Path, str] = {}

    def move(key: str, path: str) -> str:
        if is_within(path, config.deploy.shared_paths):
            return path
        source = local_file(key, path, ", and is in none of deploy.shared_paths")
        if source not in copied:
            _refuse_links_out(key, source)
            name = re.sub(r"[^A-Za-z0-9.-]", "_", key)
            # Two adapters' names may differ only in what was replaced.
            while mounts.has(f"files/{name}"):
                name += "_"
            copied[source] = mounts.add(f"files/{name}", source)
        return copied[source]

    if tls := config.tls:
        keys = ["cert_file", "key_file", "ca_file"]
        moved = {key: move(f"tls.{key}", getattr(tls, key)) for key in keys}
        config = replace(config, tls=replace(tls, **moved))
    if https := config.router.https:
        keys = ["cert_file", "key_file"]
        moved = {key: move(f"router.https.{key}", getattr(https, key)) for key in keys}
        config = replace(config, router=replace(config.router, https=replace(https, **moved)))
    return mounts, move_paths(config, move)


def local_file(key: str, path: str, hint: str = "") -> Path:
    if "\0" in path:
        raise SetupError(f"{key}: a path cannot hold a NUL character")
    # os.path's, as it leaves an unknown ~user as it is. rsync would copy a link as a link.
    source = Path(os.path.expanduser(path)).resolve()  # noqa: PTH111
    if not os.path.exists(source):  # noqa: PTH110 (pathlib's raises on a name that is too long)
        raise SetupError(f"{key}: {path} does not exist{hint}")
    return source


def portable(path: Path) -> str:
    """With ~ for the home folder, so that the file also serves a colleague."""
    path, home = path.resolve(), Path.home().resolve()
    return f"~/{path.relative_to(home)}" if path.is_relative_to(home) else str(path)


def _add_package(mounts: FileMounts, config: Config, origin: Origin) -> None:
    package = config.deploy.package or origin.package
    if not package:
        raise SetupError("set deploy.package to a checkout, a wheel or a git+ URL, or deploy.image")
    if package.startswith("git+"):
        if _holds_credentials(package):
            raise SetupError("deploy.package holds credentials, which would be written to the file")
        mounts.requirement = package
        return
    source = local_file("deploy.package", package)
    if source.suffix == ".whl":
        if not re.fullmatch(r"[\w.+-]+", source.name):
            raise SetupError(f"deploy.package: pip cannot install a wheel named {source.name!r}")
        mounts.requirement = mounts.add(source.name, source)
        return
    # Not the whole folder: Ray would read all of it, virtual environments too, to hash it.
    for name in _checkout_parts(source):
        mounts.add(f"source/{name}", source / name)
    mounts.requirement = "./source"
    pins = source / "constraints.txt"
    ray_pin = f"ray=={config.deploy.ray_version or origin.ray_version}"
    if pins.exists() and ray_pin in pins.read_text().split():
        mounts.constraints = mounts.add("source/constraints.txt", pins)


def _with_extra(requirement: str, extra: str) -> str:
    is_url = requirement.startswith("git+")
    return f"baton-serve[{extra}] @ {requirement}" if is_url else f"{requirement}[{extra}]"


def _holds_credentials(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise SetupError("deploy.package is not a valid URL") from None
    return bool(parts.password or (parts.username and "http" in parts.scheme))


def _checkout_parts(checkout: Path) -> list[str]:
    try:
        project = tomllib.loads((checkout / "pyproject.toml").read_text())
        packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    except (OSError, ValueError, KeyError):
        packages = []
    if "cluster" not in packages:
        raise SetupError(f"deploy.package: {checkout} is neither a wheel nor a checkout of Baton")
    return ["pyproject.toml", "README.md", "LICENSE", *packages]


def _add_secrets(mounts: FileMounts, config: Config, origin: Origin) -> None:
    secrets: dict[str, str] = {}
    if name := config.deploy.secrets_file:
        path = local_file("deploy.secrets_file", name)
        secrets = read_secrets(path)
        if path.stat().st_mode & 0o077:
            raise SetupError(
                f"other users can read {name}, and could read its copy on each node: chmod 600 it"
            )
        mounts.add(SECRETS_FILE, path)
    for tenant in config.tenants:
        if tenant.api_key_env and tenant.api_key_env not in secrets:
            raise SetupError(
                f"tenant {tenant.name}: deploy.secrets_file must have a line for its api_key_env"
            )
    key_digests(config.tenants, secrets)
    if HUB_TOKEN in secrets:
        return
    if origin.hub_token_file:
        mounts.add(HUB_TOKEN_FILE, Path(origin.hub_token_file))
        mounts.notes.append(f"The nodes get your hub token, from {origin.hub_token_file}")
    elif HUB_TOKEN in os.environ:
        mounts.notes.append(f"The nodes do not get {HUB_TOKEN}: put it in deploy.secrets_file")


def _refuse_links_out(key: str, source: Path) -> None:
    """Refuse symlinks that lead out of the folder, as those in a Hugging Face snapshot do."""
    for path in source.rglob("*"):
        if path.is_symlink() and (
            path.readlink().is_absolute() or not path.resolve().is_relative_to(source)
        ):
            raise SetupError(
                f"{key}: the link {path} would be broken on the nodes; copy the folder with cp -rL"
            )
