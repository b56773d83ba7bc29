"""Runs the policies against the registry: reads the routers' reports, publishes the decisions."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from cluster.autoscaling.role_policy import RolePolicy
from cluster.autoscaling.rules import Rules, Size
from cluster.autoscaling.scaler import Scaler
from protocol.demand import Demand
from protocol.logs import log
from protocol.registry import Registry
from router.control.client import RouterEntry
from router.control.interface import Decision, PoolTarget, RoleChange, Scaling
from router.live_settings import LiveSettings

_KEPT_DECISIONS = 50


class Controller:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._scaler = Scaler()
        self._roles = RolePolicy()
        self._scaling: Scaling | None = None

    def step(self, now_s: float, sizes: Mapping[str, Size]) -> dict[str, int]:
        """Raises ConnectionError if the registry is out of reach."""
        registry, decode = self._registry, msgspec.json.decode
        earlier = self._scaling = self._scaling or self._recover(now_s)
        text = registry.notice("rules")
        rules = decode(text, type=Rules) if text else Rules(pools={})
        if settings := registry.notice("settings"):
            models = LiveSettings.decode(settings).models
            rules = rules.with_objectives({key: each.slo.tpot_ms for key, each in models.items()})
        reports = [decode(each, type=RouterEntry).demand for each in registry.entries("routers")]
        if any(pool.role == "auto" for pool in rules.pools.values()):
            changes = [*earlier.role_changes, *self._decide_roles(now_s, rules, reports)]
            earlier = self._scaling = replace(earlier, role_changes=changes[-_KEPT_DECISIONS:])
            registry.pin("roles", msgspec.json.encode(self._roles.requested_roles))
            reports = self._roles.for_scaling(now_s, reports)
        verdicts = self._scaler.decide(now_s, rules, sizes, reports if text else [])
        targets = {
            name: PoolTarget(sizes[name].min_replicas, sizes[name].max_replicas, *verdict)
            for name, verdict in verdicts.items()
        }
        new = [
            Decision(time.time(), name, sizes[name].target, *verdict)
            for name, verdict in verdicts.items()
            if verdict.replicas != sizes[name].target
        ]
        decisions = [*earlier.decisions, *new][-_KEPT_DECISIONS:]
        scaling = replace(earlier, targets=targets, decisions=decisions)
        registry.pin("scaling", msgspec.json.encode(scaling))
        self._scaling = scaling
        for each in new:
            change = each.pool, each.from_replicas, each.to_replicas, each.reason
            log.info("scaling %s from %d to %d: %s", *change)
        return {name: verdict.replicas for name, verdict in verdicts.items()}

    def _recover(self, now_s: float) -> Scaling:
        """The decisions made before Serve's controller restarted."""
        text = self._registry.notice("scaling")
        earlier = msgspec.json.decode(text, type=Scaling) if text else Scaling()
        for each in earlier.role_changes:
            age_s = max(0, time.time() - each.unix_time_s)
            self._roles.recall(now_s - age_s, each.pool, each.to_role)
        return earlier

    def _decide_roles(
        self, now_s: float, rules: Rules, reports: Sequence[Demand]
    ) -> list[RoleChange]:
        new = [RoleChange(time.time(), *each) for each in self._roles.decide(now_s, rules, reports)]
        for each in new:
            change = each.worker, each.from_role, each.to_role, each.reason
            log.info("changing the role of worker %s from %s to %s: %s", *change)
        return new
