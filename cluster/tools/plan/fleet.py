"""The planner's control plane: it starts, drains and reassigns workers as the policies say."""

import asyncio
import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from cluster.autoscaling.role_policy import RolePolicy
from cluster.autoscaling.rules import Rules, Size
from cluster.autoscaling.scaler import DECISION_INTERVAL_S, Scaler, Verdict
from cluster.config.blueprint import ROLES
from cluster.tools.plan.fast_forward import FastForwardEngine
from cluster.tools.plan.layout import Layout
from cluster.tools.simulation.members import SimulatedRouter, SimulatedWorker
from cluster.tools.simulation.network import Network
from protocol.demand import Demand
from router.control.demand_meter import DemandMeter

DEFAULT_COLD_START_S = 90.0


class ScalingPolicy(Protocol):
    def decide(
        self, now_s: float, rules: Rules, sizes: Mapping[str, Size], reports: Sequence[Demand]
    ) -> dict[str, Verdict]: ...


@dataclass(frozen=True)
class Step:
    at_s: float
    pool: str
    from_replicas: int
    to_replicas: int
    reason: str


@dataclass(frozen=True)
class RoleStep:
    at_s: float
    pool: str
    worker: str
    from_role: str
    to_role: str
    reason: str


@dataclass
class Roles:
    """The roles in one replay's `role: auto` pools."""

    # By pool, how many workers prefill: first at the start, and afterwards at the end.
    prefill_workers: dict[str, int] = field(default_factory=dict)
    changes: list[RoleStep] = field(default_factory=list)

    def details(self) -> dict[str, object]:
        changes = [asdict(each) for each in self.changes]
        return {"auto_prefill_workers": self.prefill_workers, "role_changes": changes}


@dataclass
class Elasticity:
    """How one replay's pools are scaled, and afterwards what came of it."""

    cold_start_s: float = DEFAULT_COLD_START_S
    new_policy: Callable[[], ScalingPolicy] = Scaler
    # Where a pool does not begin at its minimum.
    initial_replicas: Mapping[str, int] = field(default_factory=dict)
    decisions: list[Step] = field(default_factory=list)
    # By pool. A worker counts from when it is asked for until it has drained.
    gpu_hours: dict[str, float] = field(default_factory=dict)

    def details(self) -> dict[str, object]:
        return {
            "cold_start_s": self.cold_start_s,
            "gpu_hours": round(sum(self.gpu_hours.values()), 6),
            "pool_gpu_hours": {name: round(hours, 6) for name, hours in self.gpu_hours.items()},
            "decisions": [asdict(step) for step in self.decisions],
        }


class SimulatedFleet:
    def __init__(
        self,
        layout: Layout,
        network: Network,
        rng: random.Random,
        elasticity: Elasticity | None,
        roles: Roles,
    ) -> None:
        self._layout = layout
        self._network = network
        self._rng = rng
        self._scales = elasticity is not None
        self._elasticity = elasticity or Elasticity()
        self._roles = roles
        self._role_policy = RolePolicy()
        self._specs = {spec.pool_name: spec for spec in layout.pools()}
        self._numbers = {name: itertools.count() for name in self._specs}
        self._running: dict[str, list[SimulatedWorker]] = {name: [] for name in self._specs}
        # When each will be ready.
        self._loading: dict[str, list[float]] = {name: [] for name in self._specs}
        self._draining: dict[asyncio.Task[None], str] = {}

    async def start(self) -> None:
        for name, spec in self._specs.items():
            count = self._elasticity.initial_replicas.get(name, spec.engine.pool.min_replicas)
            for _ in range(count):
                await self._add(name)
            for member in self._running[name][: self._roles.prefill_workers.get(name, 0)]:
                member.worker.change_role(ROLES["prefill"])

    async def control(self, routers: Sequence[SimulatedRouter]) -> None:
        """Until it is cancelled. Routers cost no simulated time, so their number stays."""
        clock = asyncio.get_running_loop().time
        config, policy = self._layout.config, self._elasticity.new_policy()
        rules = Rules.of(self._layout.router(), self._layout.pools(), config.autoscaling)
        meters = [DemandMeter(r.dispatcher, rules.kinds(), rules.split, clock) for r in routers]
        scales_to_zero = self._scales and not any(self._size(n).min_replicas for n in self._specs)
        for router in routers:
            router.dispatcher.waking.may_wake = scales_to_zero
        began_s = clock()
        while True:
            await self._pay_for_interval()
            for name, loading in self._loading.items():
                while loading and loading[0] <= clock():
                    loading.pop(0)
                    await self._add(name)
            for router in routers:
                router.discover()
            now_s, sizes = clock() - began_s, {name: self._size(name) for name in self._specs}
            reports = [meter.read() for meter in meters]
            self._reassign(now_s, rules, reports)
            if not self._scales:
                continue
            reports = self._role_policy.for_scaling(now_s, reports)
            verdicts = policy.decide(now_s, rules, sizes, reports)
            for name, (replicas, reason) in verdicts.items():
                if replicas != sizes[name].target:
                    step = Step(round(now_s, 1), name, sizes[name].target, replicas, reason)
                    self._elasticity.decisions.append(step)
                    self._resize(name, replicas - sizes[name].target, clock())

    def _reassign(self, now_s: float, rules: Rules, reports: Sequence[Demand]) -> None:
        """Workers take their roles one interval after the decision, as replicas do at worst."""
        requested = self._role_policy.requested_roles
        for name, members in self._running.items():
            if rules.pools[name].role == "auto":
                for member in members:
                    member.take_role(requested)
                roles = [member.worker.hello.role for member in members]
                self._roles.prefill_workers[name] = roles.count("prefill")
        verdicts = self._role_policy.decide(now_s, rules, reports)
        self._roles.changes += [RoleStep(round(now_s, 1), *each) for each in verdicts]

    async def _pay_for_interval(self) -> None:
        clock, hours = asyncio.get_running_loop().time, self._elasticity.gpu_hours
        draining, began_s = list(self._draining.values()), clock()
        try:
            await asyncio.sleep(DECISION_INTERVAL_S)
        finally:
            for name, spec in self._specs.items():
                gpus = (self._size(name).target + draining.count(name)) * spec.engine.gpus
                hours[name] = hours.get(name, 0) + gpus * (clock() - began_s) / 3600

    def _size(self, name: str) -> Size:
        pool, running = self._specs[name].engine.pool, len(self._running[name])
        target = running + len(self._loading[name])
        return Size(pool.min_replicas, pool.most_replicas, target, running)

    def _resize(self, name: str, change: int, now_s: float) -> None:
        """As Serve does: those that are loading go first, and then the newest."""
        self._loading[name] += [now_s + self._elasticity.cold_start_s] * change
        for _ in range(-change):
            if self._loading[name]:
                self._loading[name].pop()
            else:
                task = asyncio.create_task(_remove(self._running[name].pop()))
                self._draining[task] = name
                task.add_done_callback(self._draining.pop)

    async def _add(self, name: str) -> None:
        worker_id = f"{name}-{next(self._numbers[name])}"
        spec = self._specs[name]
        worker = SimulatedWorker(worker_id, spec, FastForwardEngine, self._network, self._rng)
        await worker.start()
        self._running[name].append(worker)


async def _remove(member: SimulatedWorker) -> None:
    await member.drain()
    await member.close()
