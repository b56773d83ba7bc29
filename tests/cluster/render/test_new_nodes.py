"""Ray's autoscaler, given the node types of an AWS file and Ray's fake provider in AWS's place."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FAKE_HEAD_NODE_TYPE,
    FakeMultiNodeProvider,
)

from cluster.render.environment import OBJECT_STORE_BYTES
from tests.cluster.render.launching import AWS, CHECKOUT, launcher, write_node_files
from tests.support.cluster import BATON, one_cluster_at_a_time
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.isolated, pytest.mark.timeout(1200)]

# Only a node type of the file can have given a node this label.
_NODE_TYPES = """
import json, ray
ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
nodes = [node["Labels"].get("baton/pool") for node in ray.nodes() if node["Alive"]]
print(json.dumps(sorted(filter(None, nodes))))
"""


def with_fake_provider(document):
    types = document["available_node_types"]
    types[FAKE_HEAD_NODE_TYPE] = types.pop(document["head_node_type"])
    for node_type in types.values():
        # So that nothing but a pending replica can bring a node.
        node_type["min_workers"] = 0
        node_type["resources"]["object_store_memory"] = OBJECT_STORE_BYTES
    provider = {
        # Its own type needs a file of defaults that Ray's wheel leaves out.
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    }
    return document | {
        "provider": provider,
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
    }


def ready_pools():
    try:
        with urllib.request.urlopen("http://127.0.0.1:8000/v1/cluster", timeout=10) as response:
            workers = json.load(response)["workers"]
    except OSError:
        return []
    return sorted(worker["pool"] for worker in workers if worker["state"] == "ready")


def test_a_pending_replica_brings_a_node_of_its_pools_type(tmp_path, word_model):
    pool = {"gpus_per_worker": 1}
    document = launcher(
        {
            "model": str(word_model),
            "engine": "sim",
            "pools": {"prefill": pool, "decode": pool},
            "deploy": AWS | {"shared_paths": [str(word_model)], "open_files_limit": 4096},
        }
    )
    folder = write_node_files(document, tmp_path)
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(with_fake_provider(document)))
    env = os.environ | {
        "HOME": str(tmp_path),
        "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}",
        "PYTHONPATH": str(CHECKOUT),
        "RAY_AUTH_TOKEN": "of-this-test",
        "RAY_ADDRESS": "127.0.0.1:6379",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    }
    env.pop("CUDA_VISIBLE_DEVICES", None)

    def run(script):
        command = ["bash", "-ec", f". ./env.sh; {script}"]
        return subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=120)

    def deploy(decode_workers):
        config = yaml.safe_load((folder / "baton.yaml").read_text())
        config["pools"]["decode"]["min_replicas"] = decode_workers
        (folder / "baton.yaml").write_text(yaml.safe_dump(config))
        serve_config = yaml.safe_load(run(f"{shlex.join(BATON)} render serve -c baton.yaml"))
        assert serve_config["applications"][0]["args"]["router"]["labels"]
        # The fake nodes share one machine's ports.
        serve_config["proxy_location"] = "HeadOnly"
        (folder / "serve.yaml").write_text(yaml.safe_dump(serve_config))
        run("serve deploy serve.yaml")
        wait_until(lambda: ready_pools() == ["decode"] * decode_workers + ["prefill"], 120)
        return json.loads(run(shlex.join([sys.executable, "-c", _NODE_TYPES])))

    # Ray's sockets need a short path. Its processes end with the test's PID namespace.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as ray_folder,
        one_cluster_at_a_time(),
    ):
        run(
            f"ray start --head --temp-dir={ray_folder} --object-store-memory={OBJECT_STORE_BYTES} "
            "--autoscaling-config=~/ray_bootstrap_config.yaml >&2"
        )
        assert deploy(decode_workers=1) == ["decode", "prefill"]
        assert deploy(decode_workers=2) == ["decode", "decode", "prefill"]
