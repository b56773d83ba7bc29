"""Rendering a configuration with `models`."""

from dataclasses import replace

import pytest
import yaml

from cluster.config.file import parse_config
from protocol.errors import SetupError
from tests.cluster.render.launching import AWS, CHECKOUT, ORIGIN, kubernetes_objects, launcher
from tests.cluster.render.test_kuberay import application_of

H100 = {"decode": {"accelerator": "H100", "min_replicas": 0, "max_replicas": 2}}
MODELS = {
    "chat": {"model": "acme/small", "engine": "builtin", "pools": H100},
    "code": {"model": "acme/huge", "engine": "builtin", "pools": H100},
}


def groups_of(service):
    specs = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    return {each["groupName"]: (each["minReplicas"], each["maxReplicas"]) for each in specs}


def test_each_models_pools_get_nodes_and_are_tied_to_them():
    service = kubernetes_objects({"models": MODELS})[0]
    assert groups_of(service) == {"chat-decode": (0, 3), "code-decode": (0, 3)}
    pools = application_of(service).all_pools()
    assert {name: pool.labels for name, pool in pools.items()} == {
        name: {"baton/pool": name} for name in ("chat-decode", "code-decode")
    }


def test_the_example_puts_both_models_on_one_group_of_nodes():
    document = yaml.safe_load((CHECKOUT / "deploy/examples/kubernetes-two-models.yaml").read_text())
    service = kubernetes_objects(document)[0]
    assert list(groups_of(service)) == ["decode"]
    assert application_of(service).all_pools().keys() == parse_config(document).all_pools().keys()


def test_each_models_own_weights_must_fit():
    sizes_bytes = {"acme/small": 1 << 30, "acme/huge": 200 << 30}
    origin = replace(ORIGIN, weight_bytes=lambda config: sizes_bytes[config.model])
    with pytest.raises(SetupError, match=r"models\.code\.pools\.decode: the weights take 200 GiB"):
        launcher({"models": MODELS, "deploy": AWS}, origin)


def test_a_models_folder_is_copied_to_the_nodes(word_model):
    models = MODELS | {"code": MODELS["code"] | {"model": str(word_model)}}
    assert str(word_model) in launcher({"models": models, "deploy": AWS})["file_mounts"].values()
