"""Tells from a request's key which tenant is calling."""

import hmac
import ipaddress
from collections.abc import Callable, Mapping, Sequence

from protocol.errors import RequestError
from router.tenants.keys import digest, key_digests
from router.tenants.settings import TenantSettings
from router.tenants.tenant import Tenant

# Whoever calls, where there are no tenants.
_ANYONE = TenantSettings(name="", admin=True)
# Of each worker's KV cache, for all tenants together. The eviction policy keeps the rest.
_DEFAULT_RETENTION_SHARE = 0.25


class Directory:
    """Raises SetupError for a tenant that could not be served as its settings say."""

    def __init__(
        self,
        settings: Sequence[TenantSettings],
        environment: Mapping[str, str],
        clock: Callable[[], float],
        secret: bytes = b"",
    ) -> None:
        """`secret` is the same on every router of the cluster, and no tenant knows it."""
        self._environment = environment
        self._clock = clock
        self._secret = secret
        # A tenant that is removed stays listed, as its requests may still be under way and its
        # counters must not go backwards.
        self.tenants: list[Tenant] = []
        self.update(settings)

    def update(self, settings: Sequence[TenantSettings]) -> None:
        """Changes nothing if it raises. A tenant that stays keeps its cache, usage and balance."""
        digests = key_digests(settings, self._environment)
        known = {tenant.name: tenant for tenant in self.tenants}
        for each in settings or [_ANYONE]:
            if each.name in known:
                known[each.name].update(each, self._namespace(each))
            else:
                known[each.name] = Tenant(each, self._namespace(each), self._clock)
                self.tenants.append(known[each.name])
            share = each.cache_retention_share
            equal_share = _DEFAULT_RETENTION_SHARE / (len(settings) or 1)
            known[each.name].retention_share = equal_share if share is None else share
        self._anyone = None if settings else known[_ANYONE.name]
        self._by_digest = [(key, known[name]) for name, keys in digests.items() for key in keys]

    def authenticate(self, authorization: str | None) -> Tenant:
        if self._anyone is not None:
            return self._anyone
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            message = "send an API key in the header `Authorization: Bearer KEY`"
            raise RequestError(message, status=401, code="missing_api_key")
        return self.tenant_of(key)

    def tenant_of(self, key: str) -> Tenant:
        # Digests have one length, and all are compared, so that timing reveals nothing.
        offered = digest(key.strip())
        found = [each for known, each in self._by_digest if hmac.compare_digest(known, offered)]
        if not found:
            raise RequestError("the API key is not valid", status=401, code="invalid_api_key")
        return found[0]

    def _namespace(self, tenant: TenantSettings) -> bytes:
        """It outlasts the tenant's keys. It is unknown to other tenants, who could otherwise aim at
        collisions of the fast hash that names blocks."""
        if tenant is _ANYONE:
            return b""
        owner = f"group {tenant.cache_group}" if tenant.cache_group else f"tenant {tenant.name}"
        return hmac.digest(self._secret, owner.encode(), "sha256")


def exposure_warning(host: str, settings: Sequence[TenantSettings]) -> str | None:
    if settings or is_loopback(host):
        return None
    return (
        f"NO API KEY IS NEEDED on {host}: anyone who can reach this port can use the model and "
        "see the cluster. Add `tenants` to the configuration, or listen on 127.0.0.1."
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
