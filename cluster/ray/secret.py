"""The secret that routers and workers show each other."""

import os
import secrets

from ray.experimental import internal_kv

from protocol.rpc import Access, TlsSettings

_KEY = b"cluster_secret"
_NAMESPACE = b"baton"


def cluster_access(tls: TlsSettings | None) -> Access:
    """Each replica calls this itself, so that the secret is in no Serve config and no log."""
    return Access(os.environ.get("BATON_CLUSTER_SECRET") or _stored_secret(), tls)


def _stored_secret() -> str:
    """Made once for the Ray cluster, and kept in its store."""
    internal_kv._internal_kv_put(_KEY, secrets.token_hex(32), overwrite=False, namespace=_NAMESPACE)
    return str(internal_kv._internal_kv_get(_KEY, namespace=_NAMESPACE).decode())
