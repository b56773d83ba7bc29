"""What Serve's controller runs as it starts, however the cluster was launched.

`serve_environment` names `prepare` in RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH. Changes to
HAProxy's configuration belong in `cluster.ray.haproxy_manager`, which runs in another process.
"""

from typing import Any

import ray

from cluster.ray import compat
from cluster.ray.haproxy_manager import HAProxyManager
from cluster.ray.versions import use_own_versions
from protocol.watchdog import Watchdog


def prepare() -> None:
    compat.check_ray()
    use_own_versions()
    _use_our_haproxy_manager()
    # Ray restarts a controller that dies, but nothing else watches for one that freezes.
    Watchdog("Serve's controller").start_heartbeats()


def _use_our_haproxy_manager() -> None:
    initialise = compat.INIT_PROXY_STATE_MANAGER.get()
    serves_manager = compat.HAPROXY_MANAGER_ACTOR.get()

    def initialise_with_ours(self: Any, *, proxy_actor_class: Any, **keywords: Any) -> None:
        if proxy_actor_class is serves_manager:
            proxy_actor_class = ray.remote(num_cpus=0)(HAProxyManager)
        initialise(self, proxy_actor_class=proxy_actor_class, **keywords)

    compat.INIT_PROXY_STATE_MANAGER.replace(initialise_with_ours)
