"""The keys that keep KV off TCP, and the warning for a cluster that lacks them."""

import math
import os
import random
import re
import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from cluster.config.file import read_config
from cluster.render.document import merged
from cluster.render.node_commands import RDMA_DEVICES
from cluster.render.packing import nodes_to_hold
from protocol.errors import SetupError
from tests.cluster.render.launching import (
    AWS,
    CHECKOUT,
    GCP,
    kubernetes_objects,
    launcher,
    run_on_node,
    warnings_for,
    write_node_files,
)
from tests.cluster.render.test_kuberay import application_of, pods_of
from tests.support.cluster import BATON

pytestmark = pytest.mark.usefixtures("home")

PODS = {"image": "baton:1"}
RDMA_PODS = PODS | {"kubernetes": {"rdma_resource": "rdma/ib"}}
EFA_PODS = PODS | {"kubernetes": {"rdma_resource": "vpc.amazonaws.com/efa"}}
HEAD = {"ssh_key": "key", "head": {"hosts": ["10.0.0.1"]}}
HOSTS = HEAD | {
    "pools": {"prefill": {"hosts": ["10.0.0.2"]}, "decode": {"hosts": ["10.0.0.3"], "gpus": 8}}
}
RDMA_HOSTS = HOSTS | {"rdma": True}
EFA = {"NetworkInterfaces": [{"InterfaceType": "efa", "SubnetId": "subnet-1", "Groups": ["sg-1"]}]}
EFA_NODES = AWS | {
    "rdma": True,
    "head": {"overrides": {"SecurityGroupIds": ["sg-1"]}},
    "pools": {"prefill": {"overrides": EFA}, "decode": {"overrides": EFA}},
}


def shared(**node):
    return {"pools": {"prefill": {"share_nodes_with": "decode"}, "decode": node}}


ONE_POD = PODS | shared(max_nodes=1)


@pytest.mark.parametrize(
    ("deploy", "words"),
    [
        (PODS, "TCP between pods, even on one node.* deploy.kubernetes.rdma_resource"),
        (AWS, "TCP between nodes.* EFA interfaces.* max_nodes: 1"),
        (GCP, "TCP between nodes.* deploy.rdma"),
        (HOSTS, "TCP between nodes.* deploy.rdma: true.* one host"),
        # A new revision's worker may start in the spare pod.
        (PODS | shared(), "TCP between pods.*IPC: give deploy.pools.decode max_nodes: 1"),
        # This key gives devices to pods only.
        (HOSTS | RDMA_PODS, "TCP between nodes"),
        (RDMA_PODS | {"env": {"UCX_TLS": "tcp,cuda"}}, "TCP.* allows no RDMA transport"),
        (RDMA_HOSTS | {"env": {"UCX_TLS": "^ib"}}, "TCP.* allows no RDMA transport"),
        (ONE_POD | {"env": {"UCX_TLS": "tcp,cuda_copy"}}, "TCP.* does not allow cuda_ipc"),
        (RDMA_HOSTS | {"env": {"UCX_NET_DEVICES": "eth1"}}, "TCP.* names no RDMA device"),
        (RDMA_HOSTS | {"env": {"UCX_NET_DEVICES": "mlx5_0:1"}}, "8 GPUs will share"),
        (EFA_PODS, "transfer.backend: LIBFABRIC"),
        (EFA_NODES, "transfer.backend: LIBFABRIC"),
    ],
)
def test_a_slow_path_is_warned_of(deploy, words):
    (warning,) = warnings_for(deploy)
    assert re.search(words, warning)


def test_grpc_is_warned_of_whatever_the_nodes_have():
    (warning,) = warnings_for(RDMA_PODS, transfer={"transport": "grpc"})
    assert "transfer.transport is grpc" in warning


@pytest.mark.parametrize(
    ("deploy", "config"),
    [
        (RDMA_PODS, {}),
        (RDMA_PODS | {"env": {"UCX_TLS": "rc_x,cuda,tcp"}}, {}),
        (RDMA_HOSTS | {"env": {"UCX_NET_DEVICES": "mlx5_0:1,mlx5_1:1,eth1"}}, {}),
        (HOSTS | PODS | {"docker_options": ["--device=/dev/infiniband"]}, {}),
        (EFA_PODS, {"transfer": {"backend": "LIBFABRIC"}}),
        (EFA_NODES, {"transfer": {"backend": "LIBFABRIC"}}),
        (ONE_POD, {}),
        (AWS | shared(max_nodes=1), {}),
        (HEAD | shared(hosts=["10.0.0.1"]), {}),
        (PODS, {"pools": {"decode": {}}}),
    ],
)
def test_a_fast_path_or_a_lone_worker_is_not(deploy, config):
    assert warnings_for(deploy, **config) == []


def test_the_command_warns_on_standard_error_and_prints_a_clean_file(home):
    (home / "baton.yaml").write_text(yaml.safe_dump({"deploy": PODS}))
    done = subprocess.run(
        [*BATON, "render", "kuberay", "-c", "baton.yaml"],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"PYTHONPATH": str(CHECKOUT), "HF_HUB_OFFLINE": "1"},
    )
    kinds = [each["kind"] for each in yaml.safe_load_all(done.stdout)]
    assert kinds == ["RayService", "NetworkPolicy"]
    assert "Warning" not in done.stdout
    assert done.stderr.splitlines()[-1].startswith("Warning: KV will go over TCP")


def test_workers_pods_get_rdma_devices_and_the_head_does_not():
    deploy = RDMA_PODS | {"pools": {"decode": {"rdma_devices": 4, "annotations": {"net": "a"}}}}
    pods = pods_of(kubernetes_objects({"deploy": deploy})[0])
    head, *workers = (pod["spec"]["containers"][0] for pod in pods)
    assert "securityContext" not in head
    assert "rdma/ib" not in head["resources"]["limits"]
    for container, devices in zip(workers, (1, 4), strict=True):
        assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
        assert container["resources"]["limits"] == container["resources"]["requests"]
        assert container["resources"]["limits"]["rdma/ib"] == devices
        assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert [pod["metadata"].get("annotations") for pod in pods] == [None, None, {"net": "a"}]


def test_only_containers_with_workers_get_rdma_devices():
    device = f"--device={RDMA_DEVICES}"
    document = launcher({"deploy": EFA_NODES | PODS})
    validate_config(prepare_config(document))
    options = {
        name: kind.get("docker", {}).get("worker_run_options")
        for name, kind in document["available_node_types"].items()
    }
    wanted = ["--gpus=all", device]
    assert options == {"ray_head": None, "prefill": wanted, "decode": wanted}
    for head, is_a_worker in (("10.0.0.1", False), ("10.0.0.2", True)):
        document = launcher({"deploy": RDMA_HOSTS | PODS | {"head": {"hosts": [head]}}})
        assert device in document["docker"]["worker_run_options"]
        assert (device in document["docker"].get("head_run_options", [])) == is_a_worker
        assert (RDMA_DEVICES in document["head_start_ray_commands"][0]) == is_a_worker


def test_a_node_that_cannot_do_rdma_says_why_before_its_ray_is_stopped(tmp_path):
    check, stop, start = launcher({"deploy": RDMA_HOSTS})["worker_start_ray_commands"]
    assert stop.endswith("ray stop")
    assert "ulimit -l unlimited && " in start
    check = check.replace(f"-d {RDMA_DEVICES}", "-d ~/devices")
    with pytest.raises(AssertionError, match="there is no /dev/infiniband here"):
        run_on_node(check, tmp_path)
    (tmp_path / "devices").mkdir()
    # Whether the real limit may be raised depends on who runs the test.
    with pytest.raises(AssertionError, match="memlock"):
        run_on_node(f"ulimit() {{ false; }}; {check}", tmp_path)
    run_on_node(f"ulimit() {{ true; }}; {check}", tmp_path)


@pytest.mark.parametrize(("engine", "memory"), [("builtin", "48Gi"), ("trtllm", "64Gi")])
def test_a_pod_has_room_for_the_host_tier_that_its_engine_pins_by_default(engine, memory):
    service, _ = kubernetes_objects({"engine": engine, "deploy": {"image": "baton:1"}})
    group = service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]
    assert group["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"] == memory


def test_pools_that_share_nodes_select_one_group_of_pods():
    pools = {"prefill": {"tensor_parallel": 2, "host_kv_cache_gib": 10}, "decode": {}}
    service, _ = kubernetes_objects({"pools": pools, "deploy": ONE_POD})
    (group,) = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert [pool.labels for pool in application_of(service).pools.values()] == [group["labels"]] * 2
    assert (group["minReplicas"], group["maxReplicas"]) == (1, 1)
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": 18, "memory": "174Gi", "nvidia.com/gpu": 3}


def test_pools_that_share_nodes_select_one_node_type(tmp_path):
    pools = {"prefill": {"max_replicas": 5}, "decode": {"max_replicas": 4}}
    document = launcher({"pools": pools, "deploy": AWS | shared()})
    _, kind = document["available_node_types"].values()
    size = (kind["node_config"]["InstanceType"], kind["min_workers"], kind["max_workers"])
    assert size == ("p5.48xlarge", 1, 3)
    deployed = read_config(write_node_files(document, tmp_path) / "baton.yaml").pools
    assert [pool.labels for pool in deployed.values()] == [kind["labels"]] * 2


@pytest.mark.parametrize(
    ("workers", "node_gpus", "nodes"),
    [
        ([(1, 3), (1, 3)], 2, 3),
        ([(3, 3), (1, 3)], 4, 3),
        ([(3, 3), (2, 1)], 4, 4),
        ([(0.5, 1), (0.5, 1)], 1, 1),
        ([(0.6, 3)], 2, 2),
        ([(1 / 3, 3), (0, 9)], 1, 1),
        ([(4, 10**12), (1, 10**12)], 8, 625 * 10**9),
    ],
)
def test_nodes_are_counted_for_workers_of_several_sizes(workers, node_gpus, nodes):
    assert nodes_to_hold(workers, node_gpus) == nodes


def test_sizes_that_divide_each_other_waste_no_node():
    rng = random.Random(0)
    for _ in range(200):
        workers = [(size, rng.randrange(9)) for size in (0.25, 0.5, 1, 2, 4, 8)]
        assert nodes_to_hold(workers, 8) == math.ceil(sum(size * n for size, n in workers) / 8)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"deploy": {"rdma": True}}, "set deploy.kubernetes.rdma_resource"),
        ({"deploy": {"kubernetes": {"rdma_resource": "ib"}}}, "a name such as rdma/ib"),
        ({"deploy": {"kubernetes": {"rdma_resource": "nvidia.com/gpu"}}}, "not that of GPUs"),
        ({"deploy": {"pools": {"decode": {"rdma_devices": 2}}}}, "needs .*rdma_resource"),
        ({"deploy": {"head": {"share_nodes_with": "decode"}}}, "not for the head"),
        ({"deploy": {"pools": {"prefill": {"share_nodes_with": "x"}}}}, "not one of the pools"),
        ({"deploy": {"pools": {"decode": {"share_nodes_with": "decode"}}}}, "nodes of its own"),
        ({"deploy": shared(share_nodes_with="prefill")}, "nodes of its own"),
        ({"deploy": merged(shared(), {"pools": {"prefill": {"gpus": 2}}})}, "move its other keys"),
        ({"deploy": shared(gpus=1, max_nodes=1)}, "pools.prefill and pools.decode .* take 2 nodes"),
        (
            {"pools": {"prefill": {"accelerator": "L4"}, "decode": {}}, "deploy": shared()},
            "pools.decode must have the accelerator",
        ),
        (
            {"pools": {"prefill": {"tensor_parallel": 4}, "decode": {}}, "deploy": shared(gpus=2)},
            "pools.prefill: a worker needs 4",
        ),
    ],
)
def test_pods_that_could_not_work_are_refused(config, message):
    with pytest.raises(SetupError, match=message):
        kubernetes_objects(config)


@pytest.mark.parametrize(("cloud", "words"), [(AWS, "InterfaceType: efa"), (GCP, "nicType: MRDMA")])
def test_rdma_on_a_cloud_needs_its_interfaces(cloud, words):
    with pytest.raises(SetupError, match=words):
        launcher({"deploy": cloud | {"rdma": True}})
