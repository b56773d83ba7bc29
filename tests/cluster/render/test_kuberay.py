import shlex

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from cluster.config.file import parse_config
from protocol.errors import SetupError
from tests.cluster.render.launching import kubernetes_objects, run_on_node
from worker.draining import DRAIN_TIMEOUT_S

POOLS = {
    "prefill": {"accelerator": "H100", "tensor_parallel": 4, "max_replicas": 3},
    "Long_Decode": {"role": "decode", "min_replicas": 2, "max_replicas": 5},
}


def pods_of(service):
    cluster = service["spec"]["rayClusterConfig"]
    return [each["template"] for each in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def application_of(service):
    document = yaml.safe_load(service["spec"]["serveConfigV2"])
    ServeDeploySchema.model_validate(document)
    return parse_config(document["applications"][0]["args"])


def test_rays_autoscaler_finds_a_group_for_each_pool():
    config = {"pools": POOLS, "deploy": {"pools": {"Long_Decode": {"gpus": 2}}}}
    service, _ = kubernetes_objects(config)
    spec = service["spec"]["rayClusterConfig"]
    cluster = {"metadata": {"name": "baton", "namespace": "default"}, "spec": spec}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    found = {}
    for name, pool in application_of(service).pools.items():
        (kind,) = [each for each in types if each["labels"] == pool.labels]
        accelerators = [key for key in kind["resources"] if key.startswith("accelerator")]
        found[name] = (kind["min_workers"], kind["max_workers"], kind["resources"]["GPU"])
        assert accelerators == [f"accelerator_type:{each}" for each in [pool.accelerator] if each]
    assert found == {"prefill": (1, 4, 4), "Long_Decode": (1, 4, 2)}
    (prefill,) = [each for each in spec["workerGroupSpecs"] if each["groupName"] == "prefill"]
    # As the pod's shell reads it.
    assert shlex.split(prefill["rayStartParams"]["resources"]) == ['{"accelerator_type:H100": 1}']


def test_every_pod_has_probes_shared_memory_and_the_secrets():
    config = {
        "router": {"port": 9000},
        "tenants": [{"name": "a", "api_key_env": "KEY_A"}],
        "tls": {"cert_file": "a", "key_file": "b", "ca_file": "c"},
    }
    service, _ = kubernetes_objects(config)
    key_file = application_of(service).tls.key_file
    for pod in pods_of(service):
        (container,) = pod["spec"]["containers"]
        volumes = {volume.pop("name"): volume for volume in pod["spec"]["volumes"]}
        mounted = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
        assert mounted == {
            "/dev/shm": {"emptyDir": {"medium": "Memory"}},
            key_file.removesuffix("/tls.key"): {"secret": {"secretName": "baton-tls"}},
        }
        env = {each["name"]: each for each in container["env"]}
        assert env["RAY_SERVE_ENABLE_HA_PROXY"]["value"] == "1"
        assert env["KEY_A"]["valueFrom"]["secretKeyRef"]["optional"] is False
        assert {"name": "serve", "containerPort": 9000} in container["ports"]
        assert container["livenessProbe"]["httpGet"]["path"] == "/api/healthz"
    ports = [pod["spec"]["containers"][0]["readinessProbe"]["httpGet"] for pod in pods_of(service)]
    assert [each["port"] for each in ports] == [52365, 9000, 9000]


def test_the_network_policy_opens_only_named_ports_to_others():
    settings = {"client_namespaces": ["apps"], "monitoring_namespace": "watch"}
    service, policy = kubernetes_objects({"deploy": {"kubernetes": settings}})
    own = policy["spec"]["podSelector"]
    assert all(pod["metadata"]["labels"] == own["matchLabels"] for pod in pods_of(service))
    within, *others = policy["spec"]["ingress"]
    assert within == {"from": [{"podSelector": own}]}
    opened = {}
    for rule in others:
        for peer in rule["from"]:
            selector = peer.get("podSelector") or peer["namespaceSelector"]
            (name,) = selector["matchLabels"].values()
            opened[name] = {
                port
                for each in rule["ports"]
                for port in range(each["port"], each.get("endPort", each["port"]) + 1)
            }
    assert opened == {
        "apps": {8000},
        "kuberay-operator": {8000, 8265},
        "watch": {8000, 8080, *range(9470, 9500)},
    }


def test_the_grpc_port_is_named_on_the_head_and_open_to_clients():
    service, policy = kubernetes_objects({"router": {"grpc_port": 8001}})
    (container,) = pods_of(service)[0]["spec"]["containers"]
    assert {"name": "grpc", "containerPort": 8001} in container["ports"]
    assert [each["port"] for each in policy["spec"]["ingress"][1]["ports"]] == [8000, 8001]
    assert application_of(service).router.grpc_port == 8001


def test_fault_tolerance_is_on_only_with_a_redis():
    def options(settings):
        service, _ = kubernetes_objects({"deploy": {"kubernetes": settings}})
        return service["spec"]["rayClusterConfig"].get("gcsFaultToleranceOptions")

    assert options({}) is None
    chosen = options({"redis_address": "redis:6379", "secret": "mine"})
    assert chosen["redisAddress"] == "redis:6379"
    assert chosen["redisPassword"]["valueFrom"]["secretKeyRef"]["name"] == "mine"


def test_overrides_reach_the_pod_and_its_container():
    changes = {"hostNetwork": True, "container": {"resources": {"limits": {"rdma/ib": 1}}}}
    node = {"node_selector": {"pool": "fast"}, "overrides": changes}
    service, _ = kubernetes_objects({"deploy": {"pools": {"decode": node}}})
    (spec,) = [pod["spec"] for pod in pods_of(service) if "nodeSelector" in pod["spec"]]
    assert (spec["hostNetwork"], "affinity" in spec, "container" in spec) == (True, False, False)
    assert {"rdma/ib", "nvidia.com/gpu"} < set(spec["containers"][0]["resources"]["limits"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"deploy": {"image": None}}, "set deploy.image"),
        ({"model": "/models/a"}, "the pods will not have /models/a"),
        ({"pools": {"decode": {"accelerator": "X1"}}}, "set deploy.pools.decode.node_selector"),
        ({"pools": POOLS, "deploy": {"pools": {"prefill": {"gpus": 2}}}}, "its pods has 2"),
        ({"pools": POOLS, "autoscaling": {"max_gpus": 8}}, "max_replicas needs 12 GPUs"),
        ({"deploy": {"kubernetes": {"redis_address": "redis://:pw@a"}}}, "no password"),
    ],
)
def test_what_could_not_run_is_refused(config, message):
    with pytest.raises(SetupError, match=message):
        kubernetes_objects(config)


def test_an_override_adds_to_a_containers_environment():
    overrides = {"container": {"env": [{"name": "A", "value": "b"}]}}
    service, _ = kubernetes_objects({"deploy": {"head": {"overrides": overrides}}})
    names = {each["name"] for each in pods_of(service)[0]["spec"]["containers"][0]["env"]}
    assert names > {"A", "HF_TOKEN", "RAY_SERVE_ENABLE_HA_PROXY"}


def test_routers_stay_on_the_head_unless_they_are_to_outlast_it():
    with_redis = {"deploy": {"kubernetes": {"redis_address": "redis:6379"}}}
    labels = [
        application_of(kubernetes_objects(each)[0]).router.labels for each in ({}, with_redis)
    ]
    assert labels == [{"baton/pool": "!in(prefill,decode)"}, {}]


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        ({"engine": "builtin", "tensor_parallel": 2}, "needs engine: trtllm"),
        ({"engine": "trtllm", "gpus_per_worker": 0}, "needs a GPU"),
        ({"gpus_per_worker": 1.5}, "must be whole"),
        ({"gpus_per_worker": float("inf")}, "gpus_per_worker"),
        ({"gpus_per_worker": 1e-320}, "at least 0.001"),
        ({"step_tokens": 8, "max_sequences": 9}, "each needs a token"),
    ],
)
def test_a_pool_that_could_never_start_is_refused_before_nodes_are_paid_for(pool, cause):
    with pytest.raises(SetupError, match=cause):
        kubernetes_objects({"pools": {"decode": pool}})


def test_streams_get_time_to_end_at_an_upgrade_and_when_a_pod_is_deleted():
    def grace(settings):
        service, _ = kubernetes_objects({"deploy": {"kubernetes": settings}})
        head, worker, _ = (pod["spec"] for pod in pods_of(service))
        assert "terminationGracePeriodSeconds" not in head
        env = {each["name"]: each.get("value") for each in worker["containers"][0]["env"]}
        drain_s = int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        upgrade_s = service["spec"]["rayClusterDeletionDelaySeconds"]
        return upgrade_s, drain_s, worker["terminationGracePeriodSeconds"]

    upgrade_s, drain_s, termination_s = grace({})
    assert upgrade_s == 600
    assert DRAIN_TIMEOUT_S < drain_s < termination_s
    assert grace({"upgrade_grace_s": 3600, "termination_grace_s": 0}) == (3600, 0, 0)


def test_every_pod_can_log_in_to_the_registry():
    service, _ = kubernetes_objects({"deploy": {"kubernetes": {"image_pull_secrets": ["login"]}}})
    secrets = [pod["spec"]["imagePullSecrets"] for pod in pods_of(service)]
    assert secrets == [[{"name": "login"}]] * 3


def test_the_open_files_limit_holds_under_a_kuberay_that_sets_its_own(tmp_path):
    def limits_in_pods(limit):
        service, _ = kubernetes_objects({"deploy": {"open_files_limit": limit}})
        # KubeRay's own command, with a program that prints its limit in place of `ray start`.
        scripts = [
            f"{pod['spec']['containers'][0]['args'][0]} && ulimit -n 65536; sh -c 'ulimit -n'"
            for pod in pods_of(service)
        ]
        return [int(run_on_node(script, tmp_path)) for script in scripts]

    assert limits_in_pods(1500) == [1500] * 3
    assert (tmp_path / "ray_bootstrap_config.yaml").read_text() == "{}\n"
    with pytest.raises(AssertionError, match=r"does not allow a deploy\.open_files_limit"):
        limits_in_pods(2**40)


def test_with_https_the_pods_mount_the_certificate_and_are_probed_over_tls():
    https = {"cert_file": "cert.pem", "key_file": "key.pem"}
    service, _ = kubernetes_objects({"router": {"https": https}})
    assert application_of(service).router.https.key_file == "/etc/baton/https/tls.key"
    assert service["spec"]["excludeHeadPodFromServeSvc"]
    head, *workers = (each["spec"] for each in pods_of(service))
    for pod in (head, *workers):
        assert {"name": "baton-https", "secret": {"secretName": "baton-https"}} in pod["volumes"]
        (container,) = pod["containers"]
        assert {"name": "baton-https", "mountPath": "/etc/baton/https"} in container["volumeMounts"]
        probe = container["readinessProbe"]["httpGet"]
        assert probe.get("scheme") == (None if pod is head else "HTTPS")
