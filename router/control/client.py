"""A router's control plane client: it discovers workers, reports load and reads scale targets."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from protocol.demand import Demand
from protocol.live import read_applied
from protocol.logs import log
from protocol.registry import POST_INTERVAL_S, Registry, keep_registered, worker_addresses
from router.control.demand_meter import DemandMeter, PoolKind
from router.control.interface import Scaling
from router.control.model_state import may_wake
from router.control.pools import ROUTERS
from router.control.serve_messages import BUILD, is_start_failure, problem_in
from router.served_model import ServedModel

# How soon a new worker is used. A lost one is noticed at once, by its stream.
_DISCOVERY_INTERVAL_S = 0.5
_STATUS_INTERVAL_S = 5
# How soon `/ready` fails once the cluster is told to stop.
_SHUTDOWN_INTERVAL_S = 0.25
# A worker that has not answered a new router by then is frozen or gone.
_CONNECT_S = 3


@dataclass(frozen=True)
class ControlPlaneSpec:
    pools: dict[str, PoolKind]
    # The replica counts to report if no scaling policy is running.
    fixed: Scaling
    # Encodes the `autoscaling` section as the rules that the scaling policy reads.
    write_rules: Callable[[dict[str, Any]], bytes]
    # The node labels that each deployment requires.
    labels: dict[str, dict[str, str]] = field(default_factory=dict)


class RouterEntry(msgspec.Struct):
    identity: dict[str, Any]
    demand: Demand


class ControlPlaneClient:
    """The router's `ControlPlane`. While Ray is unreachable, it keeps the last known state."""

    def __init__(
        self,
        registry: Registry,
        control_spec: ControlPlaneSpec,
        serve_messages: Callable[[], dict[str, str]],
    ) -> None:
        self._registry = registry
        self._control_spec = control_spec
        self._serve_messages = serve_messages
        self._scaling = control_spec.fixed
        self._problems: dict[str, str] = {}
        self._build_failure = ""
        self._refusals: list[str] = []
        self._routers: list[dict[str, Any]] = []
        self._addresses: dict[str, list[str]] = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, identity: dict[str, Any], models: Iterable[ServedModel]) -> None:
        """Returns once the running workers can be used, so that a new router refuses nothing."""
        self._identity, self._models = identity, {each.spec.model_key: each for each in models}
        meters = [self._meter(each) for each in self._models.values()]
        with suppress(ConnectionError, TimeoutError):
            await self._discover()
            await self._read_scaling()
            async with asyncio.timeout(_CONNECT_S):
                while self._has_unconnected_workers():  # noqa: ASYNC110
                    await asyncio.sleep(0.02)

        def entry() -> bytes:
            return msgspec.json.encode(
                RouterEntry(identity, _combined([each.read() for each in meters]))
            )

        loops = (
            keep_registered(self._registry, "routers", identity["id"], entry),
            _repeat(self._discover, _DISCOVERY_INTERVAL_S),
            _repeat(self._read_scaling, POST_INTERVAL_S),
            _repeat(self._read_refusals, POST_INTERVAL_S),
            _repeat(self._look_for_problems, _STATUS_INTERVAL_S),
        )
        self._tasks = [asyncio.create_task(each) for each in loops]

    def on_shutdown(self, drain: Callable[[float], Awaitable[None]]) -> None:
        """Call this after `start`. At shutdown it calls `drain(timeout_s)`, then deregisters."""

        async def drain_if_asked() -> None:
            if timeout_s := await asyncio.to_thread(self._registry.notice, "shutdown"):
                await drain(float(timeout_s))
                for task in self._tasks:
                    task.cancel()

        self._tasks.append(asyncio.create_task(_repeat(drain_if_asked, _SHUTDOWN_INTERVAL_S)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def publish_rules(self, autoscaling: dict[str, Any]) -> None:
        self._registry.pin("rules", self._control_spec.write_rules(autoscaling))

    async def routers(self) -> list[dict[str, Any]]:
        with suppress(ConnectionError):
            entries = await asyncio.to_thread(self._registry.entries, "routers")
            self._routers = [msgspec.json.decode(each)["identity"] for each in entries]
        return list({each["id"]: each for each in [*self._routers, self._identity]}.values())

    def scaling(self) -> Scaling:
        targets = {
            name: replace(target, problem=self._problems.get(name, ""))
            for name, target in self._scaling.targets.items()
        }
        return replace(self._scaling, targets=targets)

    def config_problems(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [*self._refusals, self._build_failure])))

    def _meter(self, model: ServedModel) -> DemandMeter:
        pools = {n: kind for n, kind in self._control_spec.pools.items() if n in model.spec.pools}
        split = model.spec.settings.split
        return DemandMeter(model.dispatcher, pools, split, time.monotonic, time.thread_time)

    def _has_unconnected_workers(self) -> bool:
        return any(
            set(self._addresses[key]) - {w.hello.address for w in model.dispatcher.workers.values()}
            for key, model in self._models.items()
            if model.is_loaded
        )

    async def _discover(self) -> None:
        self._addresses = await asyncio.to_thread(worker_addresses, self._registry, self._models)
        for key, model in self._models.items():
            model.connect(self._addresses[key])

    async def _read_scaling(self) -> None:
        if text := await asyncio.to_thread(self._registry.notice, "scaling"):
            self._scaling = msgspec.json.decode(text, type=Scaling)
        self._note_which_may_wake()

    def _note_which_may_wake(self) -> None:
        targets = self.scaling().targets
        for model in self._models.values():
            model.dispatcher.waking.may_wake = may_wake([targets.get(n) for n in model.spec.pools])

    async def _read_refusals(self) -> None:
        text = await asyncio.to_thread(self._registry.notice, "refusal")
        entries = await asyncio.to_thread(read_applied, self._registry)
        # Many replicas may refuse for one reason.
        replicas = {each.refusal: each.replica for each in entries if each.refusal}
        self._refusals = [(text or b"").decode()]
        self._refusals += [f"{name} refused the change: {why}" for why, name in replicas.items()]

    async def _look_for_problems(self) -> None:
        """Runs even if no replica is missing, as old workers can hide an upgrade that is stuck."""
        messages = await asyncio.to_thread(self._serve_messages)
        self._build_failure = messages.pop(BUILD, "")
        self._problems = {
            name: problem_in(message, self._control_spec.labels.get(name))
            or self._unresolved_failure(name)
            for name, message in messages.items()
        }
        self._note_which_may_wake()

    def _unresolved_failure(self, pool: str) -> str:
        """While Serve tries again, a message about a slow start can replace that of the failure."""
        problem, target = self._problems.get(pool, ""), self._scaling.targets.get(pool)
        if not (is_start_failure(problem) and target and target.wanted_replicas):
            return ""
        workers = (w for model in self._models.values() for w in model.dispatcher.workers.values())
        return "" if pool == ROUTERS or any(w.hello.pool == pool for w in workers) else problem


def _combined(demands: list[Demand]) -> Demand:
    """The router's demand, from that on each of its models. Every meter reads the same CPU time."""
    pools = {name: pool for demand in demands for name, pool in demand.pools.items()}
    return msgspec.structs.replace(demands[0], pools=pools)


async def _repeat(action: Callable[[], Awaitable[None]], interval_s: float) -> None:
    while True:
        try:
            await action()
        except ConnectionError as error:
            log.debug("%s", error)
        except Exception:
            log.exception("could not process an update from the control plane")
        await asyncio.sleep(interval_s)
