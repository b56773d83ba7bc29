"""Brings the API's rules in a running AWS cluster's security group up to date.

Ray writes rules only into a group that has none, and a group with a new name would make `ray up`
replace the head. So the head runs this module whenever it deploys:

    python -m cluster.render.security_group REGION CLUSTER PORT[,PORT] [CIDR...]
"""

import sys
from dataclasses import dataclass, field
from typing import Any

# Marks the rules that Baton may remove later.
DESCRIPTION = "Baton: deploy.api_cidrs"
_SSH_PORT = 22


@dataclass(frozen=True, order=True)
class Rule:
    """Admits one IPv4 range to one TCP port."""

    port: int
    cidr: str

    def permission(self) -> dict[str, Any]:
        ranges = [{"CidrIp": self.cidr, "Description": DESCRIPTION}]
        return {"IpProtocol": "tcp", "FromPort": self.port, "ToPort": self.port, "IpRanges": ranges}


@dataclass
class Changes:
    add: list[Rule] = field(default_factory=list)
    remove: list[Rule] = field(default_factory=list)
    # Wanted rules from before Baton marked its own.
    mark: list[Rule] = field(default_factory=list)
    # Rules that the configuration does not ask for, and that someone else may have added.
    leave: list[Rule] = field(default_factory=list)


def group_name(cluster: str) -> str:
    """Ray's default, so that the group stays the same with or without `api_cidrs`."""
    return f"ray-autoscaler-{cluster}"


def changes_for(permissions: list[dict[str, Any]], ports: list[int], cidrs: list[str]) -> Changes:
    """`permissions` is the group's `IpPermissions`, as EC2 describes them."""
    descriptions = {
        Rule(each["FromPort"], source["CidrIp"]): source.get("Description")
        for each in permissions
        if each["IpProtocol"] == "tcp" and each["FromPort"] == each["ToPort"] != _SSH_PORT
        for source in each.get("IpRanges", [])
    }
    wanted = {Rule(port, cidr) for port in ports for cidr in cidrs}
    changes = Changes(add=sorted(wanted - descriptions.keys()))
    for rule, description in sorted(descriptions.items()):
        if rule in wanted:
            if not description:
                changes.mark.append(rule)
        elif description == DESCRIPTION or (wanted and rule.port in ports and not description):
            changes.remove.append(rule)
        elif rule.port in ports or not description:
            changes.leave.append(rule)
    return changes


def update(region: str, cluster: str, ports: list[int], cidrs: list[str]) -> None:
    import boto3

    ec2 = boto3.resource("ec2", region_name=region)
    running = [
        {"Name": "tag:ray-cluster-name", "Values": [cluster]},
        {"Name": "instance-state-name", "Values": ["running"]},
    ]
    # Another VPC may have a group of the same name.
    group_ids = {
        group["GroupId"]
        for instance in ec2.instances.filter(Filters=running)
        for group in instance.security_groups
        if group["GroupName"] == group_name(cluster)
    }
    for group_id in sorted(group_ids):
        group = ec2.SecurityGroup(group_id)
        changes = changes_for(group.ip_permissions, ports, cidrs)
        # Adding comes first, so that a client in both an old range and a new one is never shut out.
        for rule in changes.add:
            group.authorize_ingress(IpPermissions=[rule.permission()])
            print(f"Opened port {rule.port} to {rule.cidr} in {group_id}.")
        for rule in changes.remove:
            group.revoke_ingress(
                IpPermissions=[rule.permission() | {"IpRanges": [{"CidrIp": rule.cidr}]}]
            )
            print(f"Closed port {rule.port} to {rule.cidr} in {group_id}.")
        for rule in changes.mark:
            ec2.meta.client.update_security_group_rule_descriptions_ingress(
                GroupId=group_id, IpPermissions=[rule.permission()]
            )
        for rule in changes.leave:
            print(
                f"Warning: port {rule.port} is open to {rule.cidr}, which deploy.api_cidrs does "
                "not ask for. The rule was kept, as it may have been added by hand. To close it, "
                f"run: aws ec2 revoke-security-group-ingress --region {region} --group-id "
                f"{group_id} --protocol tcp --port {rule.port} --cidr {rule.cidr}",
                file=sys.stderr,
            )


if __name__ == "__main__":
    update(sys.argv[1], sys.argv[2], [*map(int, sys.argv[3].split(","))], sys.argv[4:])
