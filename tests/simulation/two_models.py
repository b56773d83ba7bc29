"""Two models on one network, each under faults of its own, while the configuration changes.

Requests go through the router's real directories of tenants and models. Service discovery is as
wrong as it can be: every model is told of every worker, as if each address had been reused.
"""

import asyncio
import dataclasses
import itertools
import random
from collections import Counter
from functools import partial
from hashlib import sha256
from types import SimpleNamespace
from unittest import mock

from protocol.errors import RequestError
from protocol.model import ModelSource
from router.generation.request import CompletionRequest
from router.live_settings import LiveModel, LiveSettings
from router.model_directory import ModelDirectory
from router.served_model import ServedModel
from router.settings import RoutingSpec, SloSettings
from router.tenants.directory import Directory
from router.tenants.settings import TenantSettings
from tests.simulation.scenario import Scenario
from tests.support.simulated import Cluster, FaultyNetwork, now_s

# The token ids that each model's tokeniser makes of a prompt. No reply has any of them.
VOCABULARIES = {"chat": range(30, 100), "code": range(400, 500)}
# The first is the main model.
_KEYS = {"chat": "", "code": "code"}
_LONGEST_LAG_S = 0.5


class _ModelCluster(Cluster):
    """One model's workers, and each router's part for that model."""

    def __init__(self, name, shared, **settings):
        super().__init__(**settings)
        self.name, self.network, self._numbers = name, shared.network, shared.numbers
        self._strays = shared.strays
        self._spec = dataclasses.replace(self._spec, served_name=name, model_key=_KEYS[name])

    async def restart(self, spec):
        if spec.engine.model.name != self.name:
            engine = dataclasses.replace(spec.engine, model=ModelSource(self.name))
            spec = dataclasses.replace(spec, engine=engine, model_key=_KEYS[self.name])
        worker = self.workers[worker_id := await super().restart(spec)].worker
        submit = worker.submit

        def check_and_submit(order, session):
            prompt = memoryview(order.packed_tokens).cast("I")[: order.prompt_tokens]
            if not set(prompt) <= set(VOCABULARIES[self.name]):
                self._strays.append(f"{worker_id} of {self.name} got another model's token ids")
            submit(order, session)

        worker.submit = check_and_submit
        return worker_id


class _Model(Scenario):
    """It brings the faults and the checks of one model, and is given its traffic."""

    def __init__(self, seed, name, shared):
        super().__init__(seed)
        self.make_cluster = partial(_ModelCluster, name, shared)
        self.is_built, self._is_over = asyncio.Event(), shared.is_over

    async def _traffic(self):
        self.is_built.set()
        await self._is_over.wait()


class _Router:
    """The directories of one router, over the simulated dispatchers of its models."""

    def __init__(self, parts, settings):
        specs = [cluster._spec for cluster, _ in parts]
        simulated = {cluster.name: router for cluster, router in parts}
        self.parts = parts
        self.tenants = Directory(settings.tenants, {}, now_s)
        with (
            mock.patch(
                "router.served_model.Dispatcher",
                lambda spec, *_: simulated[spec.served_name].dispatcher,
            ),
            mock.patch("router.served_model.Connections"),
            mock.patch.object(ServedModel, "load", _load_nothing),
        ):
            self.models = ModelDirectory(RoutingSpec(tuple(specs), lists_models=True), None)
        self.update(settings)

    def update(self, settings):
        self.settings = settings
        self.tenants.update(settings.tenants)
        self.models.update(settings.over(self.models.spec))


def _load_nothing(model):
    model.is_loaded = True
    model.preprocessor = SimpleNamespace(caches=SimpleNamespace(update=lambda _spec: None))


class TwoModels:
    def __init__(self, seed):
        self.seed = seed
        self.seen = Counter()
        self._rng = random.Random(f"two models {seed}")
        self._routers = {}
        self._served = ["chat", "code"]
        self._settings = self._draw_settings()

    async def run(self):
        shared = SimpleNamespace(
            network=FaultyNetwork(50, self._rng),
            numbers=itertools.count(),
            is_over=asyncio.Event(),
            strays=[],
        )
        self._models = {n: _Model(self._rng.getrandbits(32), n, shared) for n in VOCABULARIES}
        try:
            async with asyncio.TaskGroup() as tasks:
                for model in self._models.values():
                    tasks.create_task(model.run())
                    await model.is_built.wait()
                await asyncio.gather(self._traffic(), self._reconfigure())
                shared.is_over.set()
        finally:
            assert not shared.strays, shared.strays[0]
        self.seen += sum((each.seen for each in self._models.values()), Counter())

    def _draw_settings(self):
        rng = self._rng
        share, aliased = rng.choice([0, 0.5, 1]), rng.choice(self._served)
        slos = [SloSettings(), SloSettings(ttft_ms=200, tpot_ms=50)]
        models = {
            _KEYS[name]: LiveModel(rng.choice(slos), ("alias",) * (name == aliased), ())
            for name in self._served
        }
        tenants = tuple(
            TenantSettings(
                name,
                api_key_sha256=sha256(name.encode()).hexdigest(),
                models=rng.choice([None, None, ("chat",)]),
            )
            for name in rng.choice(["ab", "ab", "a"])
        )
        shares = {"chat": share, "code": 1 - share} if "code" in self._served else {"chat": 1}
        return LiveSettings(tenants, {"split": shares}, models)

    async def _reconfigure(self):
        rng, code, removed = self._rng, self._models["code"], None
        for _ in range(rng.choice([1, 3, 8])):
            await asyncio.sleep(rng.expovariate(3))
            if rng.random() < 0.2:
                self.seen["models removed or added"] += 1
                if "code" in self._served:
                    # Its queued requests have nowhere to go, but the other model's must not suffer.
                    self._served, removed, code.specs = ["chat"], code.specs, []
                    code.may_fail = True
                    for worker_id in list(code.cluster.workers):
                        code.cluster.spawn(code.cluster.drain(worker_id))
                else:
                    self._served, code.specs = ["chat", "code"], removed
            self.seen["live changes"] += 1
            self._settings = self._draw_settings()
            for router in self._routers.values():
                lag_s = rng.uniform(0, _LONGEST_LAG_S)
                asyncio.get_running_loop().call_later(lag_s, self._follow, router)
        if "code" not in self._served:
            code.specs = removed

    def _follow(self, router):
        router.update(self._settings)

    def _router(self, number):
        """A router is replaced when one of its parts has died, or when the models change."""
        clusters = [self._models[name].cluster for name in self._served]
        parts = [(each, each.routers[number % len(each.routers)]) for each in clusters]
        if number not in self._routers or self._routers[number].parts != parts:
            self._routers[number] = _Router(parts, self._settings)
        return self._routers[number]

    async def _traffic(self):
        rng = self._rng
        for number in range(count := rng.randint(12, 32)):
            router, key = self._router(rng.randrange(2)), rng.choice("ab")
            name = rng.choice(["chat", "code", "alias", "split", "split"])
            text = f"{rng.randrange(3)} " * rng.choice([8, 100]) + str(number)
            expected = _who_may_answer(router, key, name)
            try:
                tenant = router.tenants.tenant_of(key)
                caller = SimpleNamespace(tenant=tenant, session_id=None)
                model = router.models.route(CompletionRequest(model=name, prompt=text), caller)
            except RequestError:
                if expected:
                    raise
                self.seen["unknown keys and models"] += 1
            else:
                assert model.name in expected, f"{model.name} answered for {name}"
                self._send(router, model, tenant, text, number)
            await asyncio.sleep(rng.expovariate(count / 3))

    def _send(self, router, model, tenant, text, number):
        vocabulary, scenario = VOCABULARIES[model.name], self._models[model.name]
        prompt = [vocabulary[byte % len(vocabulary)] for byte in text.encode()]
        [simulated] = [part for _, part in router.parts if part.dispatcher is model.dispatcher]
        order = {"tenant": tenant.name, "cache_salt": tenant.cache_salt(None)}
        max_tokens = self._rng.choice([1, 10, 40])
        call = scenario.cluster.call(prompt, max_tokens, router=simulated, order=order, seed=number)
        scenario.calls.append(call)


def _who_may_answer(router, key, name):
    """The models that the settings which this router has heard of allow for the request."""
    settings, served = router.settings, {cluster.name for cluster, _ in router.parts}
    tenant = next((each for each in settings.tenants if each.name == key), None)
    if tenant is None:
        return set()
    allowed = set(tenant.models or VOCABULARIES)
    if name == "split":
        shares = {side: share for side, share in settings.traffic[name].items() if side in served}
        return {side for side, share in shares.items() if share and shares.keys() <= allowed}
    if name == "alias":
        owners = {n for n in served if getattr(settings.models.get(_KEYS[n]), "aliases", ())}
        return owners & allowed
    return {name} & served & allowed
