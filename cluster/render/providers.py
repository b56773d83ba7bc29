"""The parts of a launcher file that say which machines there are."""

import ipaddress
import re
from collections.abc import Callable

from cluster.config.schema import Config
from cluster.render.document import Document, merged
from cluster.render.groups import NodeGroup
from cluster.render.instances import Instance, head_instance, pool_instance
from cluster.render.security_group import Rule, group_name
from cluster.render.settings import DeploySettings, NodeSettings
from protocol.errors import SetupError

# No group's name has an underscore.
HEAD_NODE_TYPE = "ray_head"
_AWS_IMAGE_LOOKUP = (
    "aws ssm get-parameter --query Parameter.Value --name "
    "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
)
_GCP_IMAGE = (
    "projects/deeplearning-platform-release/global/images/family/"
    "common-cu129-ubuntu-2404-nvidia-580"
)
# These take no persistent disk.
_GCP_HYPERDISK_TYPES = ("a3-ultragpu", "a4", "g4", "c4", "n4")


def host_list(config: Config, groups: list[NodeGroup]) -> Document:
    if not config.deploy.head.hosts:
        raise SetupError("set deploy.head.hosts to the address of the head node")
    (head,) = config.deploy.head.hosts
    owners: dict[str, str] = {}
    for group in groups:
        key, node = f"deploy.pools.{group.pool_name}.hosts", group.node
        if not node.hosts:
            raise SetupError(f"no host can hold pools.{group.pool_name}: set {key}")
        for host in node.hosts:
            if host in owners:
                raise SetupError(
                    f"{host} is in {owners[host]} and again in {key}; "
                    "for two pools on the same hosts, give one of them share_nodes_with"
                )
            owners[host] = key
        # Without `gpus`, only Ray will know, once it runs there.
        if node.gpus is not None:
            needed = group.nodes_at_most_replicas(node.gpus, "each of its hosts")
            if needed > len(node.hosts):
                raise SetupError(
                    f"{group.describe_most_workers()}, which take {needed} "
                    f"hosts, and {key} has {len(node.hosts)}"
                )
    others = [host for host in owners if host != head]
    return {
        "provider": {"type": "local", "head_ip": head, "worker_ips": others},
        "max_workers": len(others),
    }


def aws(config: Config, groups: list[NodeGroup]) -> Document:
    deploy = config.deploy
    region = _aws_region(deploy)
    if not deploy.machine_image:
        # Ray's own default is Ubuntu 18.04, whose drivers and Python are too old.
        raise SetupError(
            f"set deploy.machine_image to an AMI; this finds one: {_AWS_IMAGE_LOOKUP} "
            f"--region {region}"
        )
    provider: Document = {
        "type": "aws",
        "region": region,
        "availability_zone": deploy.zone,
        # A stopped node would keep its disk, and the secrets on it.
        "cache_stopped_nodes": False,
    }
    if deploy.api_cidrs:
        rules = [
            Rule(port, cidr) for port in config.router.public_ports for cidr in _api_cidrs(deploy)
        ]
        provider["security_group"] = {
            "GroupName": group_name(deploy.name),
            "IpPermissions": [rule.permission() for rule in rules],
        }

    def node_config(instance: Instance, node: NodeSettings) -> Document:
        if deploy.ssh_key and "KeyName" not in node.overrides:
            raise SetupError(
                "on aws, leave out deploy.ssh_key and Ray makes a key pair; "
                "or name yours as overrides.KeyName, for the head and each pool"
            )
        disk = {"VolumeSize": node.disk_gib, "VolumeType": "gp3", "Encrypted": True}
        return {
            "InstanceType": instance.name,
            "ImageId": deploy.machine_image,
            "BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": disk}],
        } | ({"InstanceMarketOptions": {"MarketType": "spot"}} if node.spot else {})

    return {"provider": provider} | _node_types("aws", deploy, groups, node_config)


def security_group_command(config: Config) -> str:
    """What the head of an AWS cluster runs to apply today's `api_cidrs` and ports."""
    deploy = config.deploy
    ports = ",".join(map(str, config.router.public_ports))
    words = [_aws_region(deploy), deploy.name, ports, *_api_cidrs(deploy)]
    return f"python3 -m cluster.render.security_group {' '.join(words)}"


def _api_cidrs(deploy: DeploySettings) -> list[str]:
    """Each range once, spelt as EC2 gives it back."""
    return [*dict.fromkeys(str(ipaddress.IPv4Network(cidr)) for cidr in deploy.api_cidrs)]


def _aws_region(deploy: DeploySettings) -> str:
    return _region(deploy, r"([a-z]+(?:-[a-z]+)+-\d+)(?:-[a-z]+-\d+)?[a-z]", "us-west-2a")


def gcp(config: Config, groups: list[NodeGroup]) -> Document:
    deploy = config.deploy
    region = _region(deploy, r"([a-z]+-[a-z]+\d+)-[a-z]\w*", "us-central1-a")
    if not deploy.project:
        raise SetupError("set deploy.project to the id of a GCP project")
    if deploy.api_cidrs:
        raise SetupError("deploy.api_cidrs is for aws; on gcp, open the port with a firewall rule")

    def node_config(instance: Instance, node: NodeSettings) -> Document:
        kind = "hyperdisk" if instance.name.startswith(_GCP_HYPERDISK_TYPES) else "pd"
        disk = {
            "diskSizeGb": node.disk_gib,
            "diskType": f"zones/{deploy.zone}/diskTypes/{kind}-balanced",
            "sourceImage": deploy.machine_image or _GCP_IMAGE,
        }
        settings: Document = {
            "machineType": instance.name,
            "disks": [
                {"boot": True, "autoDelete": True, "type": "PERSISTENT", "initializeParams": disk}
            ],
        }
        if instance.gpus or node.spot:
            # Neither kind can be moved while it runs.
            settings["scheduling"] = {"onHostMaintenance": "TERMINATE"}
        if node.spot:
            settings["scheduling"] |= {
                "provisioningModel": "SPOT",
                "instanceTerminationAction": "DELETE",
            }
        return settings

    provider = {
        "type": "gcp",
        "region": region,
        "availability_zone": deploy.zone,
        "project_id": deploy.project,
    }
    return {"provider": provider} | _node_types("gcp", deploy, groups, node_config)


def _region(deploy: DeploySettings, zone_pattern: str, example: str) -> str:
    """One zone for all nodes, as KV between zones is slower and is charged for."""
    match = re.fullmatch(zone_pattern, deploy.zone or "")
    if not match:
        raise SetupError(f"set deploy.zone to a zone of {deploy.provider}, such as {example}")
    return match[1]


def _node_types(
    cloud: str,
    deploy: DeploySettings,
    groups: list[NodeGroup],
    node_config: Callable[[Instance, NodeSettings], Document],
) -> Document:
    if any(node.hosts for node in (deploy.head, *deploy.pools.values())):
        raise SetupError(f"hosts are listed, but deploy.provider is {cloud}")
    head = head_instance(cloud, deploy.head)
    types: dict[str, Document] = {
        HEAD_NODE_TYPE: {
            "max_workers": 0,
            "resources": {"CPU": head.cpus},
            "node_config": merged(node_config(head, deploy.head), deploy.head.overrides),
        }
    }
    for group in groups:
        instance = pool_instance(cloud, group)
        fewest, most = group.node_bounds(instance.gpus, instance.name)
        types[group.name] = {
            "min_workers": fewest,
            "max_workers": most,
            "resources": {"CPU": instance.cpus} | group.resources(instance.gpus),
            "labels": group.pool.labels,
            "node_config": merged(node_config(instance, group.node), group.node.overrides),
        }
    return {
        "max_workers": sum(each["max_workers"] for each in types.values()),
        # The policy asks for all that it needs at once, and Ray would ration it.
        "upscaling_speed": 1000,
        "idle_timeout_minutes": deploy.idle_minutes,
        "head_node_type": HEAD_NODE_TYPE,
        "available_node_types": types,
    }
