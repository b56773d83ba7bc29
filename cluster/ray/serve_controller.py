"""What Serve's controller runs as it starts, however the cluster was launched.

`serve_environment` names `prepare` in RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH. Changes to
HAProxy's configuration belong in `cluster.ray.haproxy_manager`, which runs in another process.
"""

from typing import Any

import ray

from cluster.ray.compat import require
from cluster.ray.haproxy_manager import PURPOSE, SERVES_MANAGER, HAProxyManager
from protocol.watchdog import Watchdog


def prepare() -> None:
    _use_our_haproxy_manager()
    # Ray restarts a controller that dies, but nothing else watches for one that freezes.
    Watchdog("Serve's controller").start_heartbeats()


def _use_our_haproxy_manager() -> None:
    proxies = require("ray.serve._private.proxy_state:ProxyStateManager", PURPOSE)
    initialise = proxies.__init__

    def initialise_with_ours(self: Any, *, proxy_actor_class: Any, **keywords: Any) -> None:
        if proxy_actor_class is SERVES_MANAGER:
            proxy_actor_class = ray.remote(num_cpus=0)(HAProxyManager)
        initialise(self, proxy_actor_class=proxy_actor_class, **keywords)

    proxies.__init__ = initialise_with_ours
