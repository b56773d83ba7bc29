"""Reads tenants' API keys, of which a router keeps only the SHA-256 digests."""

import hashlib
import re
from collections.abc import Mapping, Sequence

from protocol.errors import SetupError
from router.tenants.settings import TenantSettings

# Names end up in metric labels and log lines.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEY = re.compile(r"[!-~]+")
_DIGEST = re.compile(r"[0-9A-Fa-f]{64}")


def digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def digest_of_new_key(key: str, source: str) -> str:
    """As `api_key_sha256` takes it. `source` says in an error message where the key came from."""
    if not _KEY.fullmatch(key):
        raise SetupError(f"a key in {source} has a space, is empty or is not ASCII")
    return digest(key).hex()


def key_digests(
    settings: Sequence[TenantSettings], environment: Mapping[str, str] | None
) -> dict[str, set[bytes]]:
    """Each tenant's keys. Raises SetupError for a tenant that could not be served.

    With no `environment`, this checks all but the keys that only the routers' nodes have.
    """
    digests: dict[str, set[bytes]] = {}
    owners: dict[bytes, str] = {}
    for tenant in settings:
        if not _NAME.fullmatch(tenant.name):
            raise SetupError(
                f"a tenant cannot be named {tenant.name!r}: "
                "use up to 64 letters, digits, dots, - and _"
            )
        if tenant.name in digests:
            raise SetupError(f"two tenants are named {tenant.name}")
        try:
            digests[tenant.name] = _own_digests(tenant, environment)
        except SetupError as error:
            raise SetupError(f"tenant {tenant.name}: {error}") from None
        for each in digests[tenant.name]:
            if (owner := owners.setdefault(each, tenant.name)) != tenant.name:
                raise SetupError(f"tenants {owner} and {tenant.name} have the same key")
    return digests


def _own_digests(tenant: TenantSettings, environment: Mapping[str, str] | None) -> set[bytes]:
    # No message shows a value that is refused, as it may well be the key itself.
    if not all(map(_DIGEST.fullmatch, tenant.key_digests)):
        raise SetupError(
            "api_key_sha256 takes digests of 64 hexadecimal digits, "
            "as `printf %s KEY | sha256sum` prints them"
        )
    digests = set(map(bytes.fromhex, tenant.key_digests))
    if digest("") in digests:
        raise SetupError("api_key_sha256 has the digest of an empty key")
    if (variable := tenant.api_key_env) is None:
        if not digests:
            raise SetupError("give it a key, with api_key_env or api_key_sha256")
        return digests
    if not _VARIABLE.fullmatch(variable):
        raise SetupError("api_key_env must be the name of an environment variable")
    if environment is None:
        return digests
    keys = [key for each in environment.get(variable, "").split(",") if (key := each.strip())]
    if not keys:
        raise SetupError(f"the environment variable {variable} holds no key")
    return digests | {bytes.fromhex(digest_of_new_key(key, variable)) for key in keys}
