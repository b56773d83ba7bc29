"""Private images, security groups and capacity under `ray up` on a cloud."""

import re

import pytest

from cluster.config.file import parse_config
from cluster.render.document import merged
from cluster.render.providers import security_group_command
from cluster.render.security_group import DESCRIPTION, Changes, Rule, changes_for
from tests.cluster.render.launching import (
    AWS,
    GCP,
    launcher,
    run_on_node,
    warnings_for,
    write_node_files,
    write_program,
)

pytestmark = pytest.mark.usefixtures("home")

ECR = {"image": "123456789012.dkr.ecr.us-west-2.amazonaws.com/baton:1"}
LOGIN = {"initialization_commands": ["log in"]}
H200 = {"pools": {"prefill": {}, "decode": {"accelerator": "H200"}}}
OWN_GROUP = {"overrides": {"SecurityGroupIds": ["sg-1"]}}
WIDE, NARROW = "10.0.0.0/8", "10.1.0.0/16"


def pools(node):
    return {"pools": {"prefill": node, "decode": node}}


def test_the_login_comes_after_docker_is_installed():
    install, login = launcher({"deploy": AWS | ECR | LOGIN})["initialization_commands"]
    assert ("docker.io" in install, login) == (True, "log in")


@pytest.mark.parametrize(
    ("deploy", "config", "expected"),
    [
        (AWS | ECR, {}, ["initialization_commands", "prefill, decode .*IamInstanceProfile"]),
        (GCP | LOGIN | {"image": "us-docker.pkg.dev/a/b/c"}, {}, ["overrides.serviceAccounts"]),
        (AWS | ECR | LOGIN | pools({"overrides": {"IamInstanceProfile": {"Name": "a"}}}), {}, []),
        (GCP, H200, ["a3-ultragpu-8g on demand"]),
        (GCP | pools({"spot": True}), H200, []),
        (GCP | pools({"overrides": {"reservationAffinity": {"values": ["a"]}}}), H200, []),
        (AWS | pools(OWN_GROUP), {}, ["Ray makes for deploy.head does not admit"]),
        (
            AWS | pools(OWN_GROUP) | {"head": OWN_GROUP, "api_cidrs": [WIDE]},
            {},
            ["api_cidrs has no effect"],
        ),
    ],
)
def test_what_the_cloud_would_not_do_is_warned_of(deploy, config, expected):
    found = [each for each in warnings_for(deploy, **config) if not each.startswith("KV will")]
    for words, warning in zip(expected, found, strict=True):
        assert re.search(words, warning)


def test_new_rules_change_nothing_that_would_make_ray_replace_a_node():
    before = {"deploy": AWS | {"api_cidrs": [WIDE]}}
    after = merged(before, {"router": {"port": 9000}, "deploy": {"api_cidrs": [NARROW]}})
    old, new = launcher(before), launcher(after)
    assert old["available_node_types"] == new["available_node_types"]
    # Clusters that are running have this name.
    assert new["provider"]["security_group"]["GroupName"] == "ray-autoscaler-baton"


def test_the_grpc_port_is_opened_and_closed_with_the_apis():
    config = {"router": {"grpc_port": 8001}, "deploy": AWS | {"api_cidrs": [WIDE]}}
    rules = launcher(config)["provider"]["security_group"]["IpPermissions"]
    assert [each["FromPort"] for each in rules] == [8000, 8001]
    assert security_group_command(parse_config(config)).endswith(f" 8000,8001 {WIDE}")
    assert changes_for(rules[:1], [8000, 8001], [WIDE]) == Changes(add=[Rule(8001, WIDE)])
    assert changes_for(rules, [8000], [WIDE]) == Changes(remove=[Rule(8001, WIDE)])


def test_deploying_updates_the_group_and_serves_even_if_it_cannot(tmp_path):
    deploy = AWS | {"api_cidrs": ["10.0.0.1", WIDE, WIDE]}
    programs = write_node_files(launcher({"deploy": deploy}), tmp_path) / "venv/bin"
    write_program(programs / "baton", "echo")

    def deploy_with(python):
        write_program(programs / "python3", python)
        first, serve = run_on_node("bash ~/baton-node/deploy.sh 2>&1", tmp_path).splitlines()
        assert serve.startswith("serve ")
        return first

    assert deploy_with("echo").endswith(f"security_group us-west-2 baton 8000 10.0.0.1/32 {WIDE}")
    assert "has NOT taken effect" in deploy_with("false")


@pytest.mark.parametrize(
    ("port", "description", "cidrs", "expected"),
    [
        (8000, DESCRIPTION, [WIDE], Changes()),
        (8000, None, [WIDE], Changes(mark=[Rule(8000, WIDE)])),
        (8000, None, [NARROW], Changes(add=[Rule(8000, NARROW)], remove=[Rule(8000, WIDE)])),
        (8000, DESCRIPTION, [], Changes(remove=[Rule(8000, WIDE)])),
        (7000, DESCRIPTION, [WIDE], Changes(add=[Rule(8000, WIDE)], remove=[Rule(7000, WIDE)])),
        (8000, None, [], Changes(leave=[Rule(8000, WIDE)])),
        (7000, None, [], Changes(leave=[Rule(7000, WIDE)])),
        (8000, "office", [NARROW], Changes(add=[Rule(8000, NARROW)], leave=[Rule(8000, WIDE)])),
        (9470, "Prometheus", [], Changes()),
        (22, None, [], Changes()),
    ],
)
def test_only_rules_that_are_batons_are_removed(port, description, cidrs, expected):
    source = {"CidrIp": WIDE} | ({"Description": description} if description else {})
    rule = {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, "IpRanges": [source]}
    among_nodes = {"IpProtocol": "-1", "IpRanges": [], "UserIdGroupPairs": [{"GroupId": "sg-1"}]}
    assert changes_for([among_nodes, rule], [8000], cidrs) == expected
