"""The cluster secret, with which routers and workers authenticate each other."""

import os
import secrets

from cluster.ray.compat import KeyValueStore
from protocol.rpc import Access, TlsSettings

_KEY = b"cluster_secret"
_NAMESPACE = b"baton"


def cluster_access(tls: TlsSettings | None) -> Access:
    """Each replica calls this itself, so that the secret is in no Serve config and no log."""
    return Access(os.environ.get("BATON_CLUSTER_SECRET") or _stored_secret(), tls)


def _stored_secret() -> str:
    """The first replica to ask generates the secret, and Ray's key-value store keeps it."""
    store = KeyValueStore(_NAMESPACE, timeout_s=None)
    store.put(_KEY, secrets.token_hex(32).encode(), overwrite=False)
    secret = store.get(_KEY)
    assert secret is not None
    return secret.decode()
