"""Ray's own AWS launcher makes the security group in moto's mock of EC2, and Baton updates it."""

import runpy
import shlex
import sys
from importlib.util import find_spec

import pytest
from ray.autoscaler._private.util import prepare_config

from cluster.config.file import parse_config
from cluster.render.providers import security_group_command
from tests.cluster.render.launching import AWS, launcher

pytestmark = [
    pytest.mark.fleet,
    pytest.mark.isolated,
    pytest.mark.skipif(find_spec("moto") is None, reason="needs moto: pip install 'moto[ec2]'"),
    # The module is run as a program after it has been imported.
    pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning"),
]

WIDE, NARROW = "10.0.0.0/8", "10.1.0.0/16"
SSH = (22, "0.0.0.0/0")


def launch_as_released(ec2):
    """Returns the group of a new head. Files of the first release gave rules no description."""
    from ray.autoscaler._private.aws.config import bootstrap_aws

    head = {"overrides": {"IamInstanceProfile": {"Name": "head"}}}
    document = launcher({"deploy": AWS | {"api_cidrs": [WIDE], "head": head}})
    document["provider"]["security_group"]["IpPermissions"][0]["IpRanges"] = [{"CidrIp": WIDE}]
    node = bootstrap_aws(prepare_config(document))["available_node_types"]["ray_head"]
    (group_id,) = node["node_config"]["SecurityGroupIds"]
    tags = [{"Key": "ray-cluster-name", "Value": "baton"}]
    ec2.create_instances(
        ImageId=AWS["machine_image"],
        MinCount=1,
        MaxCount=1,
        SecurityGroupIds=[group_id],
        TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
    )
    return ec2.SecurityGroup(group_id)


def test_a_running_clusters_rules_follow_the_configuration(home, monkeypatch, capsys):
    import boto3
    import moto

    def deploy(port, cidrs):
        config = parse_config({"router": {"port": port}, "deploy": AWS | {"api_cidrs": cidrs}})
        _, _, *words = shlex.split(security_group_command(config))
        monkeypatch.setattr(sys, "argv", words)
        runpy.run_module(words[0], run_name="__main__")
        group.reload()
        assert [each for each in group.ip_permissions if each["UserIdGroupPairs"]]
        rules = group.ip_permissions
        return {(each["FromPort"], r["CidrIp"]) for each in rules for r in each["IpRanges"]}

    with moto.mock_aws():
        group = launch_as_released(boto3.resource("ec2", region_name="us-west-2"))
        assert deploy(8000, [NARROW]) == {SSH, (8000, NARROW)}
        assert f"Closed port 8000 to {WIDE}" in capsys.readouterr().out
        assert deploy(8000, [NARROW]) == {SSH, (8000, NARROW)}
        assert capsys.readouterr().out == ""
        assert deploy(9000, [NARROW]) == {SSH, (9000, NARROW)}
        assert deploy(9000, []) == {SSH}

        group.authorize_ingress(IpProtocol="tcp", FromPort=9000, ToPort=9000, CidrIp=WIDE)
        assert deploy(9000, []) == {SSH, (9000, WIDE)}
        assert f"port 9000 is open to {WIDE}" in capsys.readouterr().err
        # Once the configuration has asked for it, the rule is Baton's to remove.
        assert deploy(9000, [WIDE]) == {SSH, (9000, WIDE)}
        assert deploy(8000, [WIDE]) == {SSH, (8000, WIDE)}
