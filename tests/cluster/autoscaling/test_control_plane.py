"""The registry between the scaling policy and a router, with a dict in place of Ray's store."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest
from ray.exceptions import RpcError

from cluster.autoscaling.controller import Controller
from cluster.autoscaling.rules import PoolShape, Rules, Size
from cluster.ray.registry import RayRegistry
from protocol.registry import worker_entry
from router.control import client
from router.control.client import ControlPlaneClient, ControlPlaneSpec, RouterEntry
from router.control.interface import PoolTarget, RoleChange, Scaling
from router.control.serve_messages import problem_in
from tests.cluster.autoscaling.test_scaler import report
from tests.support.models_stack import ModelsStack
from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.workers import start_worker, worker_spec

RULES = Rules({role: PoolShape(role, 4096, 1) for role in ("prefill", "decode")})
SIZES = {name: Size(1, 8, 1, 1) for name in RULES.pools}
UNSCHEDULED = (
    "Deployment 'prefill' in application 'baton' has 2 replicas that have taken more than 30s to "
    'be scheduled. Resources required for each replica: {"GPU": 1, "accelerator_type:H100": 0.001}'
    ', total resources available: {"GPU": 0}. Use `ray status` for more details.'
)


@pytest.fixture
def store():
    values = {}
    store = SimpleNamespace(is_down=False, now_s=0, values=values)

    def method(action):
        def call(*arguments, namespace, timeout):
            if store.is_down:
                raise RpcError("timed out")
            return action(*arguments)

        return call

    store.internal_kv_put = method(lambda key, value, _: values.update({key: value}))
    store.internal_kv_get = method(values.get)
    store.internal_kv_del = method(lambda key, _: values.pop(key, None))
    store.internal_kv_keys = method(lambda head: [k for k in list(values) if k.startswith(head)])
    store.internal_kv_multi_get = method(lambda keys: {key: values[key] for key in keys})
    return store


@pytest.fixture
def registry(store):
    return RayRegistry("baton", store, lambda: store.now_s)


def test_an_entry_lapses_unless_it_is_posted_again(registry, store):
    registry.post("workers", "dead", b"a")
    for store.now_s in range(10):
        registry.post("workers", "live", b"b")
        entries = registry.entries("workers")
        assert store.now_s > 2 or entries == [b"a", b"b"]
    assert entries == [b"b"]
    assert len(store.values) == 1


def test_decisions_outlast_the_controller_and_new_settings_need_no_new_one(registry):
    registry.pin("rules", RULES.notice({}))
    registry.post("routers", "r", msgspec.json.encode(RouterEntry({"id": "r"}, report(prefill=3))))
    assert Controller(registry).step(0, SIZES) == {"prefill": 4, "decode": 1}
    registry.pin("rules", RULES.notice({"max_gpus": 3}))
    assert Controller(registry).step(0, SIZES) == {"prefill": 2, "decode": 1}
    scaling = msgspec.json.decode(registry.notice("scaling"), type=Scaling)
    assert [each.to_replicas for each in scaling.decisions] == [4, 2]


async def test_a_router_finds_workers_names_what_is_missing_and_outlasts_the_store(
    registry, store, word_model
):
    Controller(registry).step(0, SIZES | {"prefill": Size(3, 3, 3, 1)})
    control_spec = ControlPlaneSpec(RULES.kinds(), Scaling(), RULES.notice)
    control_plane = ControlPlaneClient(registry, control_spec, lambda: {"prefill": UNSCHEDULED})
    async with Stack(worker_spec(word_model, "decode")) as stack:
        stack.workers.append(worker := await start_worker(worker_spec(word_model, "prefill")))
        registry.post("workers", "new", worker.address.encode())
        await control_plane.start({"id": "r"}, stack.router.models)
        assert worker.worker_id in stack.router.model.dispatcher.workers
        await eventually(lambda: "prefill" in control_plane.scaling().targets)
        await eventually(lambda: control_plane.scaling().targets["prefill"].problem)
        await eventually(lambda: registry.entries("routers"))
        store.is_down = True
        await asyncio.sleep(0.6)
        assert len((await stack.greedy([40, 41])).tokens) == 8
        assert await control_plane.routers() == [{"id": "r"}]
        assert control_plane.scaling().targets["prefill"].problem == (
            'no node has room for 2 replica(s) needing {"GPU": 1, "accelerator_type:H100": 0.001}.'
        )
        store.is_down = False
        await control_plane.close()
    assert registry.entries("routers") == []


async def test_a_router_passes_on_the_policys_role_changes(registry):
    changes = [RoleChange(1.0, "gpus", "gpus-1", "decode", "prefill", "The prompts are long")]
    registry.pin("scaling", msgspec.json.encode(Scaling(role_changes=changes)))
    control_plane = ControlPlaneClient(
        registry, ControlPlaneSpec({}, Scaling(), RULES.notice), dict
    )
    await control_plane.start({"id": "r"}, [])
    await control_plane.close()
    assert control_plane.scaling().role_changes == changes


async def test_an_upgrade_whose_new_workers_cannot_come_is_named(registry, word_model):
    fixed = Scaling({"decode": PoolTarget(1, 1, 1)})
    control_spec = ControlPlaneSpec(RULES.kinds(), fixed, RULES.notice)
    control_plane = ControlPlaneClient(registry, control_spec, lambda: {"decode": UNSCHEDULED})
    async with Stack(worker_spec(word_model, "decode")) as stack:
        registry.post("workers", "old", stack.workers[0].address.encode())
        await control_plane.start({"id": "r"}, stack.router.models)
        await eventually(lambda: control_plane.scaling().targets["decode"].problem)
        await control_plane.close()


def test_labels_are_named_once_whether_or_not_serve_names_them():
    labels = {"rack": "a"}
    assert problem_in(UNSCHEDULED, labels).endswith('Required node labels: {"rack": "a"}.')
    named = UNSCHEDULED.replace("Use `ray", 'Label selector: {"rack": "a"}. Use `ray')
    assert problem_in(named, labels).count("rack") == 1


def test_replicas_that_are_only_loading_are_no_problem():
    assert not problem_in("Upscaling from 1 to 2 replicas.")
    assert not problem_in("It has 1 replicas that have taken more than 30s to initialize.")


@pytest.mark.heavy
async def test_a_model_may_wake_unless_it_has_failed_to_start_and_has_no_worker_yet(
    registry, word_model, monkeypatch
):
    for name in ("_STATUS_INTERVAL_S", "_DISCOVERY_INTERVAL_S", "POST_INTERVAL_S"):
        monkeypatch.setattr(client, name, 0.01)
    targets = {"a-decode": PoolTarget(0, 1, 1), "b-decode": PoolTarget(1, 1, 1)}
    registry.pin("scaling", msgspec.json.encode(Scaling(targets)))
    kinds = dict.fromkeys(targets, RULES.kinds()["decode"])
    messages = {}
    control_plane = ControlPlaneClient(
        registry, ControlPlaneSpec(kinds, Scaling(), RULES.notice), messages.copy
    )
    document = {"model": str(word_model), "models": {"a": {}, "b": {}}}
    async with ModelsStack(document, without_workers="ab") as stack:
        a, b = stack.router.models
        await control_plane.start({"id": "r"}, stack.router.models)
        assert (a.takes_requests, b.takes_requests) == (True, False)
        messages["a-decode"] = "A replica failed to start with exception.\nno weights"
        await eventually(lambda: not a.takes_requests)
        messages["a-decode"] = "It has 1 replicas that have taken more than 30s to initialize."
        await asyncio.sleep(0.1)
        assert control_plane.scaling().targets["a-decode"].problem.endswith("no weights")
        stack.workers.append(worker := await start_worker(stack.blueprint.pools[0]))
        roster, entry = worker_entry("a", worker.address)
        registry.post(roster, worker.worker_id, entry)
        await eventually(lambda: a.dispatcher.waking.may_wake)
        # A router of the first release would use any worker that is listed there.
        assert (registry.entries("workers"), b.dispatcher.workers) == ([], {})
        await control_plane.close()
