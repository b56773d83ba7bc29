"""Tells from a request's key which tenant is calling."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence

from protocol.errors import RequestError, SetupError
from router.tenants.settings import TenantSettings
from router.tenants.tenant import Tenant

# Names end up in metric labels and log lines.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEY = re.compile(r"[!-~]+")
# Whoever calls, where there are no tenants.
_ANYONE = TenantSettings(name="", api_key_env="", admin=True)


class Directory:
    """Raises SetupError for a tenant that could not be served as its settings say."""

    def __init__(
        self,
        settings: Sequence[TenantSettings],
        environment: Mapping[str, str],
        clock: Callable[[], float],
    ) -> None:
        digests = _key_digests(settings, environment)
        self._by_digest: list[tuple[bytes, Tenant]] = []
        self.tenants = [] if settings else [Tenant(_ANYONE, b"", clock)]
        for each in settings:
            group = [o for o in settings if each.cache_group and o.cache_group == each.cache_group]
            # Made of the keys: equal on every router, and unknown to other tenants, who could
            # otherwise aim at collisions of the fast hash that names blocks.
            namespace = b"".join(sorted(d for o in group or [each] for d in digests[o.name]))
            self.tenants.append(tenant := Tenant(each, namespace, clock))
            self._by_digest += [(digest, tenant) for digest in digests[each.name]]

    def authenticate(self, authorization: str | None) -> Tenant:
        if not self._by_digest:
            return self.tenants[0]
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            message = "send an API key in the header `Authorization: Bearer KEY`"
            raise RequestError(message, status=401, code="missing_api_key")
        return self.tenant_of(key)

    def tenant_of(self, key: str) -> Tenant:
        # Digests have one length, and all are compared, so that timing reveals nothing.
        offered = _digest(key.strip())
        found = [each for digest, each in self._by_digest if hmac.compare_digest(digest, offered)]
        if not found:
            raise RequestError("the API key is not valid", status=401, code="invalid_api_key")
        return found[0]


def exposure_warning(host: str, settings: Sequence[TenantSettings]) -> str | None:
    if settings or _is_loopback(host):
        return None
    return (
        f"NO API KEY IS NEEDED on {host}: anyone who can reach this port can use the model and "
        "see the cluster. Add `tenants` to the configuration, or listen on 127.0.0.1."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _key_digests(
    settings: Sequence[TenantSettings], environment: Mapping[str, str]
) -> dict[str, set[bytes]]:
    digests: dict[str, set[bytes]] = {}
    for tenant in settings:
        if not _NAME.fullmatch(tenant.name):
            raise SetupError(
                f"a tenant cannot be named {tenant.name!r}: "
                "use up to 64 letters, digits, dots, - and _"
            )
        if tenant.name in digests:
            raise SetupError(f"two tenants are named {tenant.name}")
        own = set(map(_digest, _read_keys(tenant, environment)))
        for other, theirs in digests.items():
            if own & theirs:
                raise SetupError(f"tenants {other} and {tenant.name} have the same key")
        digests[tenant.name] = own
    return digests


def _read_keys(tenant: TenantSettings, environment: Mapping[str, str]) -> list[str]:
    variable, prefix = tenant.api_key_env, f"tenant {tenant.name}:"
    if not _VARIABLE.fullmatch(variable):
        # Not shown, as it may well be the key itself.
        raise SetupError(f"{prefix} api_key_env must be the name of an environment variable")
    keys = [key for each in environment.get(variable, "").split(",") if (key := each.strip())]
    if not keys:
        raise SetupError(f"{prefix} the environment variable {variable} holds no key")
    if not all(map(_KEY.fullmatch, keys)):
        raise SetupError(f"{prefix} a key in {variable} has a space or is not ASCII")
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
