"""The seeded fault simulation, and proof that it notices what it is there to notice."""

from collections import Counter
from unittest import mock

import pytest

from cluster.tools.simulation.network import SimulatedPeer
from router.dispatch.assignments import Assignments
from router.fleet.connections import Connections
from router.fleet.fleet import Fleet
from router.fleet.worker_view import WorkerView
from tests.simulation.scenario import Scenario, run_seed
from tests.simulation.two_models import TwoModels
from worker.engines.paged.handover import Handover
from worker.engines.paged.inbound import Inbound
from worker.worker import Worker

SEEDS = range(200)


@pytest.mark.heavy
def test_the_invariants_hold_under_every_kind_of_fault():
    seen = sum(map(run_seed, SEEDS), Counter())
    assert min(seen.values()) >= 10
    assert len(seen) == 15


@pytest.mark.heavy
def test_they_hold_for_two_models_while_the_configuration_changes():
    seen = sum((run_seed(seed, TwoModels) for seed in range(0, 80, 4)), Counter())
    kinds = ("live changes", "models removed or added", "unknown keys and models", "migrations")
    assert min(seen[each] for each in kinds) >= 5


def test_a_router_that_trusts_service_discovery_sends_tokens_to_the_wrong_model(monkeypatch):
    monkeypatch.setattr(Connections, "__setattr__", _setting_all_but_the_model_key)
    with pytest.raises(AssertionError, match="got another model's token ids"):
        run_seed(0, TwoModels)


def _setting_all_but_the_model_key(connections, name, value):
    vars(connections)[name] = mock.ANY if name == "_model_key" else value


def test_a_seed_repeats_exactly():
    assert [run_seed(seed) for seed in range(5)] == [run_seed(seed) for seed in range(5)]


def lease_not_checked(monkeypatch):
    release = SimulatedPeer.release

    async def always_held(*arguments):
        await release(*arguments)
        return True

    monkeypatch.setattr(SimulatedPeer, "release", always_held)


def booking_not_released(monkeypatch):
    start = WorkerView.start

    def start_and_leak(view, command, booking):
        start(view, command, booking)
        if command.start.ticket:
            view._booked = view._booked._replace(blocks=view._booked.blocks + booking.blocks)

    monkeypatch.setattr(WorkerView, "start", start_and_leak)


def blocks_reused_under_a_copy(monkeypatch):
    fetch = Inbound._fetch

    def fetch_unprotected(inbound, sequence, ticket):
        fetch(inbound, sequence, ticket)
        kv_load = inbound._kv_loads[sequence]
        inbound._pool.release(kv_load.into)
        kv_load.into = _NotReleased(kv_load.into)

    monkeypatch.setattr(Inbound, "_fetch", fetch_unprotected)


class _NotReleased(list):
    def __reversed__(self):
        return iter(())


def failed_handover_cached(monkeypatch):
    copy = Handover._copy

    async def copy_or_pretend(handover, request, keys, held):
        had_blocks = len(held)
        try:
            return await copy(handover, request, keys, held)
        finally:
            handover._pool.commit(held[had_blocks:], keys[had_blocks : len(held)])

    monkeypatch.setattr(Handover, "_copy", copy_or_pretend)
    # Among all kinds of fault, it would take many seeds to meet a handover that fails.
    monkeypatch.setattr(Scenario, "fault_kinds", ("drain",))


def order_not_cancelled(monkeypatch):
    monkeypatch.setattr(
        Assignments,
        "cancel",
        lambda assignments, state, assignment: assignment and assignments.close(state, assignment),
    )


def dead_router_not_cleared(monkeypatch):
    monkeypatch.setattr(Worker, "close_session", lambda *_: None)


def role_change_not_followed(monkeypatch):
    monkeypatch.setattr(Fleet, "_regroup", lambda *_: None)


@pytest.mark.parametrize(
    "plant",
    [
        lease_not_checked,
        booking_not_released,
        blocks_reused_under_a_copy,
        failed_handover_cached,
        order_not_cancelled,
        dead_router_not_cleared,
        role_change_not_followed,
    ],
)
def test_a_planted_fault_fails_it_and_the_seed_is_named(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=r"seed \d+ failed"):
        list(map(run_seed, SEEDS))
