import pytest
import yaml
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeDeploySchema

from cluster.config.file import parse_config
from cluster.ray.serve_config import serve_config
from protocol.errors import SetupError


def application(**keys):
    document = yaml.safe_load(yaml.safe_dump(serve_config(parse_config(keys), host="0.0.0.0")))
    return ServeDeploySchema.model_validate(document).applications[0]


def test_new_bounds_are_the_same_code_to_serve_and_a_new_revision_is_not():
    resized = application(
        router={"min_replicas": 2, "max_replicas": 4},
        pools={"prefill": {"min_replicas": 0, "max_replicas": 8}, "decode": {"min_replicas": 3}},
        autoscaling={"max_gpus": 10, "downscale_delay_s": 5},
    )
    bounds = {
        each.name: [each.autoscaling_config[key] for key in ("min_replicas", "max_replicas")]
        for each in resized.deployments
    }
    assert bounds == {"router": [2, 4], "prefill": [0, 8], "decode": [3, 3]}
    assert get_app_code_version(resized) == get_app_code_version(application())
    assert get_app_code_version(application(revision="b")) != get_app_code_version(application())


def test_the_arguments_keep_every_other_key():
    keys = {
        "model": "nobody/nothing",
        "router": {"split": "always"},
        "tenants": [{"name": "a", "api_key_env": "KEY_A"}],
        "pools": {"wide": {"role": "decode", "labels": {"disk": "ssd"}, "gpus_per_worker": 0}},
    }
    assert parse_config(application(**keys).args) == parse_config(keys)


def test_a_pool_that_can_have_no_worker_is_left_out():
    built = application(pools={"prefill": {"min_replicas": 0}, "decode": {}})
    assert [each.name for each in built.deployments] == ["router", "decode"]
    assert list(built.args["pools"]) == ["decode"]


@pytest.mark.parametrize(
    ("prefill", "cause"),
    [
        ({"min_replicas": 2, "tensor_parallel": 2}, "min_replicas need 5 GPUs"),
        ({"max_replicas": 5}, "pools.prefill.max_replicas needs 5 GPUs"),
    ],
)
def test_bounds_beyond_the_budget_are_refused(prefill, cause):
    with pytest.raises(SetupError, match=cause):
        application(pools={"prefill": prefill, "decode": {}}, autoscaling={"max_gpus": 4})
