"""A real Serve says the same of a replica that is slow to start as of one that has no node."""

import time

import pytest
import ray
from ray import serve

from cluster.ray.serve_status import current_message
from router.control.serve_messages import is_about_scheduling, problem_in
from tests.support.cluster import one_cluster_at_a_time
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.isolated]


class SlowToImport:
    """It holds up the process that loads it, as importing torch does on a busy machine."""

    def __reduce__(self):
        return time.sleep, (600,)


def pool(name, resource):
    class Replica:
        slow_import = SlowToImport()

    return serve.deployment(name=name, ray_actor_options={"resources": {resource: 1}})(Replica)


def test_only_the_replica_that_has_no_node_is_said_to_lack_room(monkeypatch):
    def message(name):
        return serve.status().applications[name].deployments[name].message

    def problem(name):
        return problem_in(current_message(name, name, message(name)))

    # Serve would wait 30 s before it says anything.
    monkeypatch.setenv("RAY_SERVE_SLOW_STARTUP_WARNING_S", "1")
    with one_cluster_at_a_time():
        ray.init(num_cpus=2, resources={"here": 1}, include_dashboard=False)
        try:
            serve.start(proxy_location="Disabled")
            for name, resource in (("slow", "here"), ("homeless", "elsewhere")):
                application = pool(name, resource).bind()
                serve.run_many(
                    [serve.RunTarget(application, name=name, route_prefix=None)],
                    wait_for_ingress_deployment_creation=True,
                    wait_for_applications_running=False,
                )
            wait_until(lambda: all(map(is_about_scheduling, map(message, ("slow", "homeless")))))
            wait_until(lambda: not problem("slow"))
            assert is_about_scheduling(message("slow"))
            assert "no node has room" in problem("homeless")
        finally:
            ray.shutdown()
