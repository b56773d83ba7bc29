"""Finds settings that a cloud, or Ray's launcher, would accept but that would not work."""

import re

from cluster.config.schema import Config
from cluster.render.groups import NodeGroup
from cluster.render.instances import pool_instance
from cluster.render.settings import DeploySettings, NodeSettings
from protocol.errors import SetupError

# For each cloud: the key that lists a node's interfaces, an interface's key for its type, the
# types that have RDMA, and the key that takes the whole node from a template instead.
_RDMA_INTERFACES = {
    "aws": ("NetworkInterfaces", "InterfaceType", ("efa", "efa-only"), "LaunchTemplate"),
    "gcp": ("networkInterfaces", "nicType", ("MRDMA", "IRDMA"), "sourceInstanceTemplate"),
}
# For each cloud: the names of its own registry's images, and the key that gives a node a role.
_REGISTRIES = {
    "aws": (re.compile(r"\d+\.dkr\.ecr\."), "IamInstanceProfile"),
    "gcp": (re.compile(r"[^/]*(docker\.pkg\.dev|gcr\.io)/"), "serviceAccounts"),
}
_GCP_TYPES_NOT_ON_DEMAND = ("a3-ultragpu-", "a4-", "a4x-")


def check_rdma_interfaces(cloud: str, groups: list[NodeGroup]) -> None:
    """A cloud gives a node no RDMA device unless it is asked for one."""
    listing, type_key, types, template = _RDMA_INTERFACES[cloud]
    for group in groups:
        overrides = group.node.overrides
        interfaces = overrides.get(listing)
        has_rdma = isinstance(interfaces, list) and any(
            isinstance(each, dict) and each.get(type_key) in types for each in interfaces
        )
        if not has_rdma and template not in overrides:
            raise SetupError(
                f"deploy.rdma is set, but the nodes of pools.{group.pool_name} would have no RDMA "
                f"device: list an interface with {type_key}: {types[0]} in "
                f"deploy.pools.{group.pool_name}.overrides.{listing}"
            )


def cloud_warnings(cloud: str, config: Config, groups: list[NodeGroup]) -> list[str]:
    deploy = config.deploy
    own = _security_group_warnings(deploy, groups) if cloud == "aws" else _capacity_warnings(groups)
    return [*own, *_registry_warnings(cloud, deploy, groups)]


def _security_group_warnings(deploy: DeploySettings, groups: list[NodeGroup]) -> list[str]:
    def names_groups(node: NodeSettings) -> bool:
        return bool(node.overrides.keys() & {"SecurityGroupIds", "NetworkInterfaces"})

    nodes = {"deploy.head": deploy.head} | {f"deploy.pools.{g.pool_name}": g.node for g in groups}
    own = [key for key, node in nodes.items() if names_groups(node)]
    # Whether a template names groups is known only to AWS.
    rays = [
        key
        for key, node in nodes.items()
        if key not in own and "LaunchTemplate" not in node.overrides
    ]
    warnings = []
    if own and rays:
        warnings.append(
            f"The nodes of {', '.join(own)} have security groups of their own, which the group "
            f"that Ray makes for {', '.join(rays)} does not admit, so these nodes will not reach "
            "each other. Give all of them the same group, with overrides.SecurityGroupIds."
        )
    if own and deploy.api_cidrs:
        warnings.append(
            f"deploy.api_cidrs has no effect on {', '.join(own)}, whose overrides name security "
            "groups. Open the API's port in those groups yourself."
        )
    return warnings


def _capacity_warnings(groups: list[NodeGroup]) -> list[str]:
    warnings = []
    for group in groups:
        kind, node = pool_instance("gcp", group).name, group.node
        scheduling = node.overrides.get("scheduling")
        is_arranged = (
            node.spot
            or "reservationAffinity" in node.overrides
            or (isinstance(scheduling, dict) and "provisioningModel" in scheduling)
        )
        if kind.startswith(_GCP_TYPES_NOT_ON_DEMAND) and not is_arranged:
            warnings.append(
                f"GCP does not sell {kind} on demand, so pools.{group.pool_name} may never get a "
                f"node. Under deploy.pools.{group.pool_name}, set spot: true, or name a "
                "reservation in overrides.reservationAffinity."
            )
    return warnings


def _registry_warnings(cloud: str, deploy: DeploySettings, groups: list[NodeGroup]) -> list[str]:
    images, role_key = _REGISTRIES[cloud]
    if not images.match(deploy.image or ""):
        return []
    warnings = []
    if not deploy.initialization_commands:
        warnings.append(
            "Unless deploy.image is public or the machine image holds credentials, the nodes "
            "cannot pull it. Log in to its registry in deploy.initialization_commands."
        )
    if without := [group.pool_name for group in groups if role_key not in group.node.overrides]:
        warnings.append(
            f"Ray gives a cloud role to the head alone, so the nodes of {', '.join(without)} have "
            f"none with which to log in to the image's registry. Set overrides.{role_key} for "
            "each of these pools."
        )
    return warnings
