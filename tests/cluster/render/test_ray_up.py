import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from cluster.config.file import read_config
from cluster.render.document import merged
from cluster.render.weights import weight_bytes
from protocol.errors import SetupError
from tests.cluster.render.launching import (
    AWS,
    CHECKOUT,
    GCP,
    ORIGIN,
    launcher,
    run_on_node,
    write_node_files,
    write_program,
)
from tests.support.word_model import save_weightless_model

pytestmark = pytest.mark.usefixtures("home")

HOSTS = {
    "ssh_key": "key",
    "head": {"hosts": ["10.0.0.1"]},
    "pools": {"prefill": {"hosts": ["10.0.0.1", "10.0.0.11"]}, "decode": {"hosts": ["10.0.0.3"]}},
}
TENANTS = [{"name": "a", "api_key_env": "KEY_A"}]
HOSTILE = 'it\'s $(touch made) `touch made` "quoted" \\ END'


def with_pool(deploy, pool=None, node=None, **keys):
    """The decode pool has these keys, and its nodes those."""
    deploy = merged(deploy, {"pools": {"decode": node or {}}})
    return {"pools": {"prefill": {}, "decode": pool or {}}, "deploy": deploy | keys}


def instance_of(node_type):
    return node_type["node_config"].get("InstanceType") or node_type["node_config"]["machineType"]


def write_secrets(home, data):
    (home / "secrets.env").touch(0o600)
    (home / "secrets.env").write_bytes(data)


@pytest.mark.parametrize(
    ("cloud", "expected"),
    [(AWS, ["g6e.2xlarge", "p5.4xlarge"]), (GCP, ["g2-standard-8", "a2-ultragpu-1g"])],
)
def test_each_pool_selects_a_node_type_of_its_own(cloud, expected, tmp_path):
    document = launcher({"deploy": cloud})
    pools = read_config(write_node_files(document, tmp_path) / "baton.yaml").pools
    types = document["available_node_types"]
    for pool, instance in zip(("prefill", "decode"), expected, strict=True):
        selected = [each for each in types.values() if each.get("labels") == pools[pool].labels]
        assert list(map(instance_of, selected)) == [instance]
        # The head, which has no GPU, would settle on the CPU.
        assert pools[pool].gpus_per_worker == 1


@pytest.mark.parametrize(
    ("pool", "node", "instance", "fewest", "most"),
    [
        ({"min_replicas": 2, "max_replicas": 5}, {}, "p5.4xlarge", 2, 6),
        ({"min_replicas": 0, "max_replicas": 2}, {"max_nodes": 2}, "p5.4xlarge", 0, 2),
        ({"tensor_parallel": 4, "min_replicas": 3}, {}, "p5.48xlarge", 2, 3),
        ({"tensor_parallel": 3, "accelerator": "L4", "max_replicas": 2}, {}, "g6.12xlarge", 1, 3),
        ({"gpus_per_worker": 0.3, "min_replicas": 4}, {}, "p5.4xlarge", 2, 3),
        ({"accelerator": "A100", "max_replicas": 9}, {}, "p4de.24xlarge", 1, 3),
        ({"max_replicas": 4}, {"instance_type": "x9.new", "gpus": 2}, "x9.new", 1, 3),
        ({"max_replicas": 4}, {"gpus": 0}, "m6i.2xlarge", 1, 1),
    ],
)
def test_nodes_are_counted_from_the_workers_that_fit_on_one(pool, node, instance, fewest, most):
    document = launcher(with_pool(AWS, pool, node, image="baton:1"))
    validate_config(prepare_config(document))
    kind = document["available_node_types"]["decode"]
    assert (instance_of(kind), kind["min_workers"], kind["max_workers"]) == (instance, fewest, most)
    if "accelerator" in pool:
        assert kind["resources"][f"accelerator_type:{pool['accelerator']}"] == 1


def test_overrides_are_merged_into_the_clouds_own_settings():
    node = {"spot": True, "overrides": {"scheduling": {"automaticRestart": False}}}
    kind = launcher(with_pool(GCP, node=node))["available_node_types"]["decode"]
    scheduling = kind["node_config"]["scheduling"]
    assert (scheduling["provisioningModel"], scheduling["automaticRestart"]) == ("SPOT", False)


def test_each_listed_host_starts_ray_with_its_pools_label(tmp_path):
    document = launcher(with_pool(HOSTS, node={"gpus": 2}, open_files_limit=1024))
    assert sorted(document["provider"]["worker_ips"]) == ["10.0.0.11", "10.0.0.3"]
    programs = write_node_files(document, tmp_path) / "venv/bin"
    write_program(programs / "ray", "echo")

    def flags(kind, host):
        command = document[f"{kind}_start_ray_commands"][1]
        write_program(programs / "hostname", "echo", "172.17.0.1", host)
        return set(run_on_node(command, tmp_path).split())

    assert {"--head", "--labels=baton/pool=prefill"} < flags("head", "10.0.0.1")
    assert {"--address=10.0.0.1:6379", "--labels=baton/pool=prefill"} < flags("worker", "10.0.0.11")
    assert {"--labels=baton/pool=decode", "--num-gpus=2"} < flags("worker", "10.0.0.3")
    with pytest.raises(AssertionError, match="no pool lists"):
        flags("worker", "10.0.0.30")


def test_the_operators_text_reaches_the_node_as_text(tmp_path):
    text = f"{HOSTILE}\nEND\nEND_\ntouch made"
    document = launcher({"served_name": text, "deploy": AWS | {"env": {"NOTE": text}}})
    folder = write_node_files(document, tmp_path)
    assert read_config(folder / "baton.yaml").served_name == text
    assert run_on_node('. ~/baton-node/env.sh; printf %s "$NOTE"', tmp_path) == text
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_secrets_reach_ray_but_not_the_file(home, tmp_path, encoding):
    lines = f'KEY_A = "sk-1"\r\n\r\n# a note\r\nexport HF_TOKEN={HOSTILE}\r\n'
    write_secrets(home, lines.encode(encoding))
    deploy = AWS | {"secrets_file": "secrets.env", "open_files_limit": 1024}
    document = launcher({"tenants": TENANTS, "deploy": deploy})
    assert "sk-1" not in json.dumps(document)
    assert document["file_mounts"]["~/baton-node/secrets.env"] == "~/secrets.env"
    folder = write_node_files(document, tmp_path)
    (home / "secrets.env").rename(folder / "secrets.env")
    write_program(folder / "venv/bin/python3", sys.executable)
    write_program(folder / "venv/bin/ray", "sh", "-c", 'printf %s "$KEY_A $HF_TOKEN"')
    start = document["worker_start_ray_commands"][1]
    assert run_on_node(start, tmp_path, PYTHONPATH=str(CHECKOUT)) == f"sk-1 {HOSTILE}"


@pytest.mark.parametrize(
    ("data", "mode", "message"),
    [
        (b"KEY_A=sk-1", 0o644, "chmod 600"),
        (b"KEY_B=sk-1", 0o600, "tenant a: deploy.secrets_file must have"),
        (b"KEY_A=", 0o600, "holds no key"),
        (b"\nsk-1", 0o600, "line 2: NAME=value"),
        (b"KEY_A=sk-1\xff", 0o600, "not UTF-8"),
    ],
)
def test_a_faulty_secrets_file_is_refused_unshown(home, data, mode, message):
    write_secrets(home, data)
    (home / "secrets.env").chmod(mode)
    with pytest.raises(SetupError, match=message) as refusal:
        launcher({"tenants": TENANTS, "deploy": AWS | {"secrets_file": "secrets.env"}})
    assert "sk-1" not in str(refusal.value)


def test_local_files_are_copied_and_shared_ones_are_not(home, tmp_path):
    for folder in ("model", "tuned"):
        (home / folder).mkdir()
    adapters = {"a b": "~/tuned", "hub": "some/adapter", "nfs": "/mnt/lora"}
    config = with_pool(AWS, {"adapters": adapters}, image="baton:1", shared_paths=["/mnt"])
    document = launcher(config | {"model": "model"})
    node = read_config(write_node_files(document, tmp_path) / "baton.yaml")
    sent = {key.replace("~/baton-node", "."): v for key, v in document["file_mounts"].items()}
    moved = node.pools["decode"].adapters
    assert sent == {node.model: "~/model", moved["a b"]: "~/tuned"}
    assert (node.served_name, moved["hub"], moved["nfs"]) == ("model", "some/adapter", "/mnt/lora")
    assert "--volume=/mnt:/mnt" in document["docker"]["run_options"]
    (home / "model/weights").symlink_to("../key")
    with pytest.raises(SetupError, match="would be broken on the nodes"):
        launcher(config | {"model": "model"})


def test_weights_that_overfill_a_pools_gpus_are_refused(home):
    model = save_weightless_model(home / "model")
    with (model / "model.safetensors").open("wb") as sparse:
        sparse.truncate(60 << 30)
    origin = replace(ORIGIN, weight_bytes=weight_bytes)
    config = {"model": "model", "deploy": AWS | {"image": "baton:1"}}
    with pytest.raises(SetupError, match=r"prefill: the weights take 60 GiB, which 1 L40S cannot"):
        launcher(config, origin)
    launcher(config | {"pools": {"prefill": {"tensor_parallel": 2}, "decode": {}}}, origin)
    save_weightless_model(model, torch_dtype="float32")
    launcher(config, origin)


def test_a_git_url_is_installed_beside_the_operators_ray():
    url = "git+ssh://git@example.com/baton.git@v1"
    document = launcher({"deploy": AWS | {"package": url}}, replace(ORIGIN, ray_version="2.62.0"))
    assert not document["file_mounts"]
    assert [each for each in document["setup_commands"] if each.endswith(f" ray==2.62.0 {url}")]


@pytest.mark.parametrize(
    ("package", "requirement"),
    [
        (str(CHECKOUT), "'./source[signing]'"),
        ("git+ssh://example.com/b.git", "'baton-serve[signing] @ git+ssh://example.com/b.git'"),
    ],
)
def test_with_trusted_keys_the_nodes_get_the_key_and_the_library(home, package, requirement):
    (home / "release.pub").touch()
    document = launcher({"trusted_keys": ["~/release.pub"], "deploy": AWS | {"package": package}})
    assert document["file_mounts"]["~/baton-node/files/trusted_keys"] == "~/release.pub"
    assert [each for each in document["setup_commands"] if each.endswith(requirement)]


def test_rays_token_is_copied_where_ray_up_would_not(home):
    older = replace(ORIGIN, ray_version="2.55.1")
    with pytest.raises(SetupError, match="ray get-auth-token --generate"):
        launcher({"deploy": AWS}, older)
    (home / ".ray").mkdir()
    (home / ".ray/auth_token").touch()
    document = launcher({"deploy": AWS}, older)
    assert "~/.ray/auth_token" in document["file_mounts"]
    # They pin another Ray.
    assert "constraints.txt" not in json.dumps(document)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (with_pool(AWS, {"tensor_parallel": 16}, image="b"), "no node type on aws has 16 H100"),
        (with_pool(GCP, {"accelerator": "L40S"}), "no node type on gcp is known to have L40S"),
        (
            with_pool(AWS, {"tensor_parallel": 2}, {"instance_type": "p5.4xlarge"}, image="b"),
            r"needs 2 GPU\(s\) on one node, and p5.4xlarge has 1",
        ),
        (
            with_pool(AWS, {"accelerator": "H200"}, {"instance_type": "p5.4xlarge"}),
            "accelerator is H200, and p5.4xlarge has H100",
        ),
        (with_pool(AWS, node={"instance_type": "x9.new"}), "set deploy.pools.decode.gpus"),
        (with_pool(AWS, {"max_replicas": 3}, {"max_nodes": 2}), "take 3 nodes"),
        (with_pool(HOSTS, {"max_replicas": 3}, {"gpus": 2}), "take 2 hosts"),
        (with_pool(HOSTS, node={"hosts": []}), "no host can hold pools.decode"),
        (with_pool(HOSTS, node={"hosts": ["10.0.0.11"]}), "10.0.0.11 is in .* and again in"),
        (with_pool(HOSTS, node={"hosts": ["a; reboot"]}), "hosts takes"),
        (with_pool(HOSTS, ssh_key=None), "set deploy.ssh_key"),
        (with_pool(HOSTS | AWS), "hosts are listed"),
        ({"autoscaling": {"max_gpus": 1}, "deploy": AWS}, "min_replicas need 2 GPUs"),
        (
            with_pool(HOSTS, {"max_replicas": 9}) | {"autoscaling": {"max_gpus": 8}},
            "max_replicas needs 9 GPUs",
        ),
        ({}, "set deploy.provider"),
        ({"deploy": AWS | {"pools": {"decoder": {}}}}, "decoder is not one of the pools"),
        ({"deploy": AWS | {"zone": "us-west-2"}}, "such as us-west-2a"),
        ({"deploy": AWS | {"machine_image": None}}, "aws ssm get-parameter .* --region us-west-2$"),
        ({"deploy": AWS | {"ssh_key": "key"}}, "KeyName"),
        ({"deploy": GCP | {"project": None}}, "set deploy.project"),
        ({"deploy": AWS | {"env": {"HF_TOKEN": "x"}}}, "HF_TOKEN is a secret"),
        ({"deploy": AWS | {"package": "git+https://token@example.com/b"}}, "holds credentials"),
        ({"deploy": AWS | {"package": "."}}, "neither a wheel nor a checkout"),
        ({"engine": "trtllm", "deploy": AWS}, "set deploy.image"),
        ({"model": "/no/such", "deploy": AWS}, "model: /no/such does not exist"),
        ({"router": {"host": "10.0.0.1"}, "deploy": AWS}, "not every node can listen on"),
        (with_pool(AWS, {"labels": {"zone": "!a"}}), "no node can be labelled"),
        (
            {"pools": {"a_b": {"role": "decode"}, "A-b": {"role": "decode"}}, "deploy": AWS},
            "rename",
        ),
    ],
)
def test_what_could_not_run_is_refused(config, message):
    with pytest.raises(SetupError, match=message):
        launcher(config)


def test_the_command_prints_the_file_alone_or_one_line(home):
    def render(config):
        (home / "baton.yaml").write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "cluster.cli", "render", "serve", "-c", "baton.yaml"]
        env = os.environ | {"PYTHONPATH": str(CHECKOUT)}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    done = render({})
    assert yaml.safe_load(done.stdout)["http_options"]["host"] == "0.0.0.0"
    assert "#   export RAY_SERVE_ENABLE_HA_PROXY=1\n" in done.stdout
    assert "add `tenants`" in done.stderr
    refused = render({"tenants": [{"name": "a", "api_key_env": "sk-1"}]})
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
    assert "sk-1" not in refused.stderr


def test_the_apis_certificate_is_copied_to_the_nodes(home, tmp_path):
    for name in ("cert.pem", "key.pem"):
        (home / name).touch()
    https = {"cert_file": "cert.pem", "key_file": "~/key.pem"}
    document = launcher({"router": {"https": https}, "deploy": AWS})
    on_nodes = read_config(write_node_files(document, tmp_path) / "baton.yaml").router.https
    for path, source in ((on_nodes.cert_file, "~/cert.pem"), (on_nodes.key_file, "~/key.pem")):
        assert document["file_mounts"][path.replace(".", "~/baton-node", 1)] == source
