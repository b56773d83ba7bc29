"""The secret that routers and workers show each other."""

import os
import secrets

from ray.experimental import internal_kv

_KEY = b"cluster_secret"
_NAMESPACE = b"baton"


def cluster_secret() -> str:
    """BATON_CLUSTER_SECRET if set; else one made once for the Ray cluster and kept in its store.

    Each replica calls this itself, so that the secret is in no Serve config and no log.
    """
    if secret := os.environ.get("BATON_CLUSTER_SECRET"):
        return secret
    internal_kv._internal_kv_put(_KEY, secrets.token_hex(32), overwrite=False, namespace=_NAMESPACE)
    return str(internal_kv._internal_kv_get(_KEY, namespace=_NAMESPACE).decode())
