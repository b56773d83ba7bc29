"""The `models` and `traffic` sections."""

import pytest

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.config.parts import part_digests
from cluster.config.pinning import pin
from cluster.ray.serve_config import serve_config
from protocol.errors import SetupError


def application(document):
    return serve_config(parse_config(document), host="127.0.0.1")["applications"][0]


def test_top_level_keys_are_each_models_defaults():
    chat, code = (
        parse_config(
            {
                "model": "acme/base",
                "revision": "v1",
                "engine": "sim",
                "slo": {"ttft_ms": 500, "tpot_ms": 30},
                "router": {"split": "always", "port": 9000},
                "models": {
                    "chat": None,
                    "code": {
                        "model": "acme/coder",
                        "slo": {"tpot_ms": 50},
                        "router": {"split": "auto"},
                        "pools": {"decode": {"min_replicas": 0, "max_replicas": 2}},
                    },
                },
            }
        )
        .by_model()
        .values()
    )
    assert (chat.model, chat.revision, chat.router.split) == ("acme/base", "v1", "always")
    assert (code.model, code.revision, code.router.split) == ("acme/coder", None, "auto")
    assert (code.slo.ttft_ms, code.slo.tpot_ms, code.router.port) == (500, 50, 9000)
    assert [*chat.pools, *code.pools] == ["chat-prefill", "chat-decode", "code-decode"]


def test_adding_and_removing_models_leaves_the_others_deployments_as_they_are():
    alone = {"model": "acme/base", "served_name": "chat", "engine": "sim"}
    code, third = {"code": {"model": "acme/coder"}}, {"third": {"block_tokens": 16}}
    one, two, three = (
        part_digests(parse_config(application(alone | {"models": models})["args"]))
        for models in ({}, {"chat": {}} | code, third | code | {"chat": {}})
    )
    assert list(one) == ["router", "prefill", "decode"]
    assert len({each.pop("router") for each in (one, two, three)}) == 3
    assert one.items() < two.items() < three.items()


def test_replica_bounds_stay_out_of_the_arguments():
    def document(least):
        pools = {
            "decode": {"min_replicas": least, "max_replicas": 3},
            "prefill": {"min_replicas": 0},
        }
        return {"pools": pools, "models": {"a": {}, "b": {"pools": pools}}}

    asleep, awake = application(document(0)), application(document(2))
    assert asleep["args"] == awake["args"]
    least = {d["name"]: d["autoscaling_config"]["min_replicas"] for d in asleep["deployments"]}
    assert least == {"router": 1, "a-decode": 0, "b-decode": 0}


def test_any_name_gives_pool_names_that_serve_and_kubernetes_take():
    names = ["Qwen/Qwen3-8B", "x" * 200, "x" * 199, "!?", "_a"]
    config = parse_config({"model": "acme/base", "models": dict.fromkeys(names)})
    assert len(config.all_pools()) == 2 * len(names)
    assert "Qwen-Qwen3-8B-decode" in config.all_pools()


def test_pinning_resolves_each_model_and_changes_no_name(word_model, monkeypatch):
    monkeypatch.chdir(word_model.parent)
    document = {"model": word_model.name, "engine": "sim", "models": {word_model.name: {}, "b": {}}}
    config = parse_config(document)
    pinned = pin(config, draw_blueprint(config, 0).sources)
    assert [each.model for each in pinned.by_model().values()] == [str(word_model.resolve())] * 2
    assert list(pinned.all_pools()) == ["prefill", "decode", "b-prefill", "b-decode"]


TWO = {"a": {}, "b": {}}
ADAPTED = {"pools": {"decode": {"adapters": {"sql": "acme/sql"}}}}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"models": {"a": {"engine": "vlm"}}}, "models.a: engine is 'vlm'"),
        ({"models": {"a": {"api": {"tool_format": "x"}}}}, "models.a: tool_format is 'x'"),
        ({"models": {"a": {"router": {"port": 1}}}}, "models.a.router.port"),
        ({"models": {"a": "acme/base"}}, "Expected `object`"),
        ({"models": {"a b": {}}}, "a model cannot be named 'a b'"),
        ({"models": {"Qwen/Qwen3-8B": {}}}, "add `model: Qwen/Qwen3-8B`"),
        ({"models": {"a": {"pools": {"decode": {"min_replicas": 0}}}}}, "models.a: there is no wo"),
        ({"models": {"a.b": {}, "a-b": {}}}, "both have the pool 'a-b-prefill'"),
        ({"models": TWO, "api": {"model_aliases": ["x"]}}, "alias or adapter 'x'"),
        ({"models": {"a": ADAPTED, "sql": {}}}, "alias or adapter 'sql'"),
        ({"models": TWO, "served_name": "c"}, "served_name is 'c'"),
        ({"traffic": {"x": {"a": 1}}}, "not a name under `models`"),
        ({"models": TWO, "traffic": {"x": {"a": 90, "b": 10}}}, "add up to 100"),
        ({"models": TWO, "traffic": {"x": {"a": 1.5, "b": -0.5}}}, "traffic.x.b is negative"),
        ({"models": TWO, "traffic": {"x": {}}}, "add up to 0"),
        ({"models": {"a": ADAPTED}, "traffic": {"sql": {"a": 1}}}, "adapter of models.a"),
        (
            {"models": TWO, "tenants": [{"name": "t", "api_key_env": "K", "models": ["c"]}]},
            "tenant t: models has 'c', which is not served; the names are: a, b",
        ),
        (
            {"models": {"a": {"engine": "sim", "pools": {"decode": {"tensor_parallel": 2}}}}},
            "models.a: pools.decode: tensor_parallel needs",
        ),
        (
            {"models": TWO, "engine": "builtin", "autoscaling": {"max_gpus": 3}},
            "min_replicas need 4 GPUs",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_place(document, cause):
    with pytest.raises(SetupError, match=cause):
        application(document)
