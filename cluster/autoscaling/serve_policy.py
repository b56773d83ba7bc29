"""Baton's scaling policy as an application-level Serve policy, run in Serve's controller."""

import math
import time
from typing import Any

import msgspec

from cluster.autoscaling.controller import Controller
from cluster.autoscaling.rules import Size
from cluster.autoscaling.scaler import DECISION_INTERVAL_S
from cluster.ray.registry import RayRegistry
from protocol.logs import log, log_to_stderr
from protocol.telemetry import TelemetrySettings


class ServePolicy:
    def __init__(self, telemetry: dict[str, Any]) -> None:
        log_to_stderr(msgspec.convert(telemetry, TelemetrySettings))
        self._controller: Controller | None = None
        self._next_s = -math.inf

    def __call__(self, contexts: dict[Any, Any]) -> tuple[dict[Any, int], dict[Any, Any]]:
        """Serve calls it ten times a second, with each deployment's `AutoscalingContext`."""
        counts = {}
        if contexts and time.monotonic() >= self._next_s:
            try:
                counts = self._step(contexts)
            except ConnectionError as error:
                log.warning("scaling is on hold: %s", error)
            except Exception:
                # An error here would also keep Serve from replacing replicas.
                log.exception("scaling is on hold, because the scaling policy failed")
            self._next_s = time.monotonic() + DECISION_INTERVAL_S
        return {
            deployment: counts.get(deployment.name, context.target_num_replicas)
            for deployment, context in contexts.items()
        }, {}

    def _step(self, contexts: dict[Any, Any]) -> dict[str, int]:
        if self._controller is None:
            self._controller = Controller(RayRegistry(next(iter(contexts)).app_name))
        sizes = {
            deployment.name: Size(
                context.capacity_adjusted_min_replicas,
                context.capacity_adjusted_max_replicas,
                context.target_num_replicas,
                context.current_num_replicas,
            )
            for deployment, context in contexts.items()
        }
        return self._controller.step(time.monotonic(), sizes)
