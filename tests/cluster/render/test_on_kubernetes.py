"""The rendered KubeRay files, given to a real kube-apiserver that has KubeRay's CRD."""

import copy
import os

import pytest
import yaml

from cluster.config.file import parse_config
from cluster.render.kuberay import render_kuberay
from tests.cluster.render.examples import EXAMPLES, render_example
from tests.cluster.render.launching import ORIGIN
from tests.cluster.render.test_kuberay import pods_of
from tests.support.kubernetes import run_api_server
from tests.support.waiting import wait_until

CRD = os.environ.get("BATON_TEST_RAYSERVICE_CRD")
pytestmark = [
    pytest.mark.fleet,
    pytest.mark.isolated,
    pytest.mark.skipif(
        not CRD, reason="set BATON_TEST_RAYSERVICE_CRD to KubeRay's ray.io_rayservices.yaml"
    ),
]

DEFAULT = {"deploy": {"image": "baton:1"}}
MANY_KEYS = {
    "tenants": [{"name": "a", "api_key_env": "KEY_A"}],
    "tls": {"cert_file": "a", "key_file": "b", "ca_file": "c"},
    "transfer": {"backend": "LIBFABRIC"},
    "pools": {"prefill": {}, "decode": {}, "On_Cpu": {"role": "decode"}},
    "deploy": {
        "image": "baton:1",
        "open_files_limit": 200_000,
        "kubernetes": {
            "rdma_resource": "vpc.amazonaws.com/efa",
            "image_pull_secrets": ["login"],
            "upgrade_grace_s": 3600,
            "termination_grace_s": 0,
        },
        "pools": {
            "prefill": {"share_nodes_with": "decode"},
            "decode": {"rdma_devices": 8, "annotations": {"k8s.v1.cni.cncf.io/networks": "a"}},
            "On_Cpu": {"gpus": 0, "node_selector": {"kind": "cpu"}},
        },
    },
}


def rendered(config):
    return render_kuberay(parse_config(config), ORIGIN).text()


def as_pod(template):
    """The CRD checks only the types of a template's fields. A Pod's values are checked too."""
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def test_the_files_are_accepted_and_a_misspelt_field_is_not(tmp_path):
    examples = [render_example(name) for name in EXAMPLES if name.startswith("kuberay")]
    with run_api_server(tmp_path) as server:
        # The CRD is too large for the annotation that a client-side apply writes.
        server.run("apply", "--server-side", "--filename", CRD)
        wait_until(lambda: server.kubectl("get", "rayservices.ray.io").returncode == 0, 60)
        server.run("create", "namespace", "baton")

        for text in (rendered(DEFAULT), rendered(MANY_KEYS), *examples):
            # As the manual says to. Some of these update the one before.
            server.run("apply", "--validate=strict", "--filename=-", text=text)
            service, _ = yaml.safe_load_all(text)
            for template in pods_of(service):
                assert server.refusal(as_pod(template)) == ""

        service, _ = yaml.safe_load_all(rendered(MANY_KEYS))
        service["metadata"]["name"] = "another"
        assert server.refusal(service) == ""
        misspelt = copy.deepcopy(service)
        misspelt["spec"]["rayClusterDeleteDelaySeconds"] = 1
        assert 'unknown field "spec.rayClusterDeleteDelaySeconds"' in server.refusal(misspelt)
        container = pods_of(service)[1]["spec"]["containers"][0]
        container["securityContext"] = {"capabilites": {"add": ["IPC_LOCK"]}}
        assert "securityContext.capabilites" in server.refusal(service)
