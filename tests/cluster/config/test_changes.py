"""The comparison of a new deployment with the running one."""

import pytest

from cluster.config.changes import Changes, compare
from cluster.config.file import parse_config
from cluster.ray.serve_config import serve_config

OPS = {"name": "ops", "api_key_env": "OPS_KEY"}
WEB = {"name": "web", "api_key_env": "WEB_KEY"}
TLS = {"cert_file": "/c", "key_file": "/k", "ca_file": "/a"}


def application(keys):
    return serve_config(parse_config(keys), host="0.0.0.0")["applications"][0]


def changes(before, after):
    return compare(application(before), application(after))


def test_the_same_configuration_changes_nothing():
    keys = {"tenants": [OPS], "tls": TLS, "api": {"model_aliases": ["x"]}}
    assert changes(keys, keys | {"block_tokens": 32}) == Changes()


def test_new_bounds_are_listed_and_restart_nothing():
    after = {
        "pools": {"prefill": {}, "decode": {"max_replicas": 4}},
        "autoscaling": {"max_gpus": 8},
    }
    assert changes({}, after) == Changes(
        ["pools.decode.max_replicas: 1 -> 4", "autoscaling.max_gpus: unset -> 8.0"]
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
    assert changes(before, after) == Changes(lines, replaces_replicas=True)


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        ({"model": "a/b"}, {"model": "c/d"}, 'replaces the model "a/b" with "c/d"'),
        ({"model": "a/b"}, {}, 'with "HuggingFaceTB/SmolLM2-135M-Instruct"'),
        ({"tenants": [OPS]}, {}, "removes authentication"),
        ({"tenants": [OPS], "api": {"metrics_need_admin": True}}, {"tenants": [OPS]}, "metrics"),
        ({"tls": TLS}, {}, "removes TLS"),
    ],
)
def test_another_model_or_less_authentication_is_warned_of(before, after, warning):
    (found,) = changes(before, after).warnings
    assert warning in found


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
    (warning,) = compare(running, application({})).warnings
    assert "cannot be compared" in warning
