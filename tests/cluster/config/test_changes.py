"""The comparison of a new deployment with the running one."""

import pytest

from cluster.config.changes import Changes, Running, compare, describe_restarts
from cluster.config.file import parse_config
from cluster.config.parts import part_digests
from cluster.ray.serve_config import serve_config

OPS = {"name": "ops", "api_key_env": "OPS_KEY"}
WEB = {"name": "web", "api_key_env": "WEB_KEY"}
TLS = {"cert_file": "/c", "key_file": "/k", "ca_file": "/a"}


def application(keys):
    return serve_config(parse_config(keys), host="0.0.0.0")["applications"][0]


def changes(before, after):
    running = application(before)
    digests = part_digests(parse_config(running["args"]))
    return compare(Running(running, digests), application(after))


def test_the_same_configuration_changes_nothing():
    keys = {"tenants": [OPS], "tls": TLS, "api": {"model_aliases": ["x"]}}
    assert changes(keys, keys | {"block_tokens": 32}) == Changes(is_live=True)


def test_new_bounds_are_listed_and_restart_nothing():
    after = {
        "pools": {"prefill": {}, "decode": {"max_replicas": 4}},
        "autoscaling": {"max_gpus": 8},
    }
    assert changes({}, after) == Changes(
        ["pools.decode.max_replicas: 1 -> 4", "autoscaling.max_gpus: unset -> 8.0"],
        is_live=True,
    )


def test_an_upgrade_is_listed_and_needs_no_question():
    before = {"revision": "a", "tenants": [OPS, WEB]}
    after = {
        "revision": "b",
        "tenants": [OPS | {"admin": True}],
        "pools": {"decode": {}, "long": {"role": "decode"}},
    }
    lines = [
        'revision: "a" -> "b"',
        "tenants.ops.admin: false -> true",
        "tenants.web: removed",
        "pools.prefill: removed",
        "pools.long: added",
    ]
    assert changes(before, after) == Changes(
        lines, restarts=["router", "decode"], is_rebuilt=True, stops=["prefill"]
    )


def pools(**decode):
    return {
        "pools": {"prefill": {"accelerator": "H100"}, "decode": {"accelerator": "H100"} | decode}
    }


@pytest.mark.parametrize(
    ("after", "sentence"),
    [
        (pools(), "The running deployment already has this configuration."),
        (pools(max_replicas=3), "No router or worker will be restarted."),
        (pools() | {"tenants": [OPS]}, "No router or worker will be restarted."),
        (pools() | {"served_name": "x"}, "This will restart the routers. Nothing else"),
        (pools(adapters={"sql": "a/b"}), "This will restart pool decode. Nothing else"),
        (pools(accelerator="H200"), "This will restart pool decode. Nothing else"),
        (pools(gpus_per_worker=0.5), "This will restart the routers and pool decode. Nothing else"),
        (pools() | {"tls": TLS}, "This will restart the routers, pool prefill and pool decode."),
    ],
)
def test_the_deployments_that_will_restart_are_named(after, sentence):
    assert describe_restarts(changes(pools(), after)).startswith(sentence)


def test_pools_whose_gpu_share_is_left_to_baton_are_not_promised_to_stay():
    found = changes({}, {"served_name": "x"})
    assert (found.restarts, found.may_restart) == (["router"], ["prefill", "decode"])
    assert "changes, pool prefill and pool decode may restart" in describe_restarts(found)


def test_deployments_without_versions_of_their_own_all_restart_when_the_arguments_change():
    running = Running(application(pools()), dict.fromkeys(["router", "prefill", "decode"]))
    assert compare(running, application(pools(max_replicas=3))).restarts == []
    after = application(pools() | {"tenants": [OPS]})
    assert compare(running, after).restarts == ["router", "prefill", "decode"]


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        ({"model": "a/b"}, {"model": "c/d"}, 'replaces the model "a/b" with "c/d"'),
        ({"model": "a/b"}, {}, 'with "HuggingFaceTB/SmolLM2-135M-Instruct"'),
        ({"tenants": [OPS]}, {}, "removes authentication"),
        ({"tenants": [OPS], "api": {"metrics_need_admin": True}}, {"tenants": [OPS]}, "metrics"),
        ({"tls": TLS}, {}, "removes TLS"),
        ({"models": {"a": {}, "b": {}}}, {"models": {"a": {}}}, 'removes the model "b"'),
        ({"models": {"a": {"model": "x/y"}}}, {"models": {"a": {}}}, 'replaces the model "x/y"'),
    ],
)
def test_another_model_or_less_authentication_is_warned_of(before, after, warning):
    (found,) = changes(before, after).warnings
    assert warning in found


def test_live_settings_and_the_adapters_of_a_pool_with_room_need_no_restart():
    def keys(share, **chat):
        models = {"a": pools(enable_lora=True) | chat, "b": pools()}
        return {"models": models, "traffic": {"both": {"a": share, "b": 1 - share}}}

    old = application(keys(1))
    running = Running(old, part_digests(parse_config(old["args"])), {"a-decode": "version"})
    chat = pools(enable_lora=True, adapters={"sql": "a/b"})
    chat |= {"slo": {"ttft_ms": 100}, "api": {"model_aliases": ["x"]}}
    found = compare(running, application(keys(0.5, **chat) | {"tenants": [OPS]}))
    assert (found.is_live, found.restarts, found.warnings) == (True, [], [])
    assert "traffic.both.b: 0.0 -> 0.5" in found.lines


def test_another_model_beside_the_first_restarts_only_the_routers():
    one = pools() | {"served_name": "chat"}
    found = changes(one, one | {"models": {"chat": {}, "code": {"model": "x/y"}}})
    assert (found.is_live, found.restarts, found.warnings) == (False, ["router"], [])
    assert (found.lines, found.stops) == (["models.code: added"], [])


def test_a_key_that_only_moves_under_models_is_no_change():
    one = pools() | {"served_name": "chat", "revision": "abc", "dtype": "float16"}
    chat = pools() | {"revision": "abc", "slo": {"ttft_ms": 5}}
    assert changes(one, {"served_name": "chat", "models": {"chat": chat}}).lines == [
        'models.chat.dtype: "float16" -> "auto"',
        "models.chat.slo.ttft_ms: unset -> 5.0",
    ]


def test_a_model_whose_pools_are_renamed_is_warned_of():
    two = pools() | {"models": {"chat": {}, "code": {"model": "x/y"}}}
    found = changes(pools() | {"served_name": "chat"}, two)
    (warning,) = found.warnings
    assert '"chat" is no longer the main model' in warning
    assert describe_restarts(found).startswith("This will stop pool prefill and pool decode.")
    _, gains = changes(two | {"served_name": "chat"}, two | {"served_name": "code"}).warnings
    assert '"code" becomes the main model' in gains
    assert changes({"served_name": "chat"}, {"served_name": "talk"}).warnings == []


def test_more_authentication_is_not_warned_of():
    assert changes({}, {"tenants": [OPS], "tls": TLS}).warnings == []


def test_neither_a_key_nor_a_control_character_is_printed():
    after = {"served_name": "a\x1b[2J", "tenants": [OPS | {"api_key_env": "sk-secret"}]}
    assert changes({"tenants": [OPS]}, after).lines == [
        'served_name: unset -> "a\\u001b[2J"',
        "tenants.ops.api_key_env: changed",
    ]


@pytest.mark.parametrize(
    "running",
    [
        {},
        {"import_path": "cluster.app:build", "args": {"config": "/etc/baton.yaml"}},
        {"import_path": "cluster.app:build", "args": {"key_of_a_later_release": 1}},
    ],
)
def test_a_deployment_that_cannot_be_read_is_not_taken_for_a_harmless_one(running):
    (warning,) = compare(Running(running, {}), application({})).warnings
    assert "cannot be compared" in warning
