"""Runs the policy against the registry: reads the routers' reports, publishes the decisions."""

import time
from collections.abc import Mapping

import msgspec

from cluster.autoscaling.rules import Rules, Size
from cluster.autoscaling.scaler import Scaler
from protocol.logs import log
from protocol.registry import Registry
from router.control.client import RouterEntry
from router.control.interface import Decision, PoolTarget, Scaling
from router.live_settings import LiveSettings

_KEPT_DECISIONS = 50


class Controller:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._scaler = Scaler()
        self._decisions: list[Decision] | None = None

    def step(self, now_s: float, sizes: Mapping[str, Size]) -> dict[str, int]:
        """Raises ConnectionError if the registry is out of reach."""
        registry, decode = self._registry, msgspec.json.decode
        if self._decisions is None:
            # Recover the decisions made before Serve's controller restarted.
            earlier = registry.notice("scaling")
            self._decisions = decode(earlier, type=Scaling).decisions if earlier else []
        text = registry.notice("rules")
        rules = decode(text, type=Rules) if text else Rules(pools={})
        if settings := registry.notice("settings"):
            models = LiveSettings.decode(settings).models
            rules = rules.with_objectives({key: each.slo.tpot_ms for key, each in models.items()})
        reports = [decode(each, type=RouterEntry).demand for each in registry.entries("routers")]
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
        decisions = [*self._decisions, *new][-_KEPT_DECISIONS:]
        registry.pin("scaling", msgspec.json.encode(Scaling(targets, decisions)))
        self._decisions = decisions
        for each in new:
            change = each.pool, each.from_replicas, each.to_replicas, each.reason
            log.info("scaling %s from %d to %d: %s", *change)
        return {name: verdict.replicas for name, verdict in verdicts.items()}
