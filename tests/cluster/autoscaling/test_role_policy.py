"""The role policy alone, fed with made-up reports."""

import random
from itertools import pairwise

import msgspec
import pytest

from cluster.autoscaling.role_model import RoleModel
from cluster.autoscaling.role_policy import RolePolicy
from cluster.autoscaling.role_tracker import LEAST_REVERSAL_S
from cluster.autoscaling.rules import ModelRules, PoolShape, Rules, Size
from cluster.autoscaling.scaler import Scaler
from protocol.demand import Backlog, Capacity, Demand, Flow, Member, PoolDemand

CAPACITY = Capacity(
    step_s=0.01,
    context_token_s=1e-7,
    prefill_token_s=1e-4,
    attention_s=0,
    step_tokens=1000,
    max_sequences=1 << 20,
    kv_tokens=1 << 30,
)


def flow(prefill, decode):
    """Work for so many prefill workers, and for so many decode workers at a TPOT of 20 ms."""
    return Flow(prefill / 1.1e-4, 0, decode * 1000, decode * 0.5e7, 0)


class Pool:
    """Stands in for workers, which obey at once, and for routers, whose reports may lag."""

    def __init__(self, workers=8, split="auto", lags_s=(0,), tpot_ms=20):
        self.rules = Rules({"gpus": PoolShape("auto", 4096, 1)}, split, tpot_ms)
        self.roles = {f"w{number}": "decode" for number in range(workers)}
        self.policy, self.changes, self.now_s = RolePolicy(), [], 0
        self.capacity, self.requests, self.backlog = CAPACITY, {}, Backlog()
        self.is_deaf = False
        self._lags_s, self._history = lags_s, []

    @property
    def prefill(self):
        return list(self.roles.values()).count("prefill")

    def run(self, seconds, prefill, decode):
        for _ in range(seconds):
            self.now_s += 1
            self._history.append(dict(self.roles))
            share = flow(prefill / len(self._lags_s), decode / len(self._lags_s))
            self.reports = [self._report(share, lag_s) for lag_s in self._lags_s]
            verdicts = self.policy.decide(self.now_s, self.rules, self.reports)
            self.changes += [(self.now_s, each) for each in verdicts]
            if not self.is_deaf:
                self.roles |= self.policy.requested_roles
        return self.prefill

    def _report(self, share, lag_s):
        roles = self._history[max(0, len(self._history) - 1 - lag_s)]
        members = tuple(Member(id, role, self.requests.get(id, 0)) for id, role in roles.items())
        view = PoolDemand(share, Backlog(), len(members), 0, self.backlog, self.capacity, members)
        return Demand({"gpus": view})


@pytest.mark.parametrize(("prefill", "decode"), [(1, 7), (3, 5), (6, 2)])
def test_the_workers_divide_as_the_work_does_in_one_move_and_stay(prefill, decode):
    pool = Pool()
    assert pool.run(10, 0.9 * prefill, 0.9 * decode) == prefill
    pool.run(600, 0.9 * prefill, 0.9 * decode)
    assert len(pool.changes) == prefill
    assert len({at_s for at_s, _ in pool.changes}) == 1
    assert f"With {prefill} prefill and {decode} decode workers" in pool.changes[0][1].reason
    assert "takes 90% of the pool's capacity" in pool.changes[0][1].reason


def test_no_worker_prefills_where_that_would_not_pay():
    # A whole step of prompt fits this objective.
    assert Pool(tpot_ms=200).run(600, 4, 4) == 0
    slow = Pool()
    assert slow.run(60, 4, 4) == 4
    slow.capacity = msgspec.structs.replace(CAPACITY, copy_token_s=1e-3)
    assert slow.run(60, 4, 4) == 0
    emptied = Pool()
    assert (emptied.run(60, 4, 4), emptied.run(60, 0, 6)) == (4, 0)


def test_with_no_objective_it_still_spares_the_streams_and_idleness_changes_nothing():
    pool = Pool(tpot_ms=None)
    assert pool.run(60, 4, 4) == 4
    assert pool.run(600, 0, 0) == 4


def test_split_sets_the_bounds_and_one_worker_always_decodes():
    assert Pool(split="never").run(60, 6, 1) == 0
    assert Pool(split="always").run(1, 0, 0) == 1
    assert Pool(workers=1, split="always").run(60, 1, 0) == 0
    pool = Pool(workers=3)
    assert pool.run(60, 3, 0) == 2
    pool.roles = {id: role for id, role in pool.roles.items() if role == "prefill"}
    assert pool.run(1, 3, 0) == 1
    assert pool.changes[-1][1].reason == "The pool has no decode worker that is ready"


def test_each_model_has_its_own_rules():
    pool = Pool(split="never")
    shapes = {"gpus": PoolShape("auto", 4096, 1, "code")}
    pool.rules = Rules(shapes, "never", models={"code": ModelRules("auto", 20)})
    assert pool.run(60, 4, 4) == 4


def test_the_worker_with_the_fewest_streams_changes():
    pool = Pool(workers=3)
    pool.requests = {"w0": 5, "w1": 2, "w2": 9}
    pool.run(60, 1, 2)
    assert [each.worker for _, each in pool.changes] == ["w1"]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(3))
def test_noise_between_two_equal_divisions_does_not_flap(seed):
    pool, rng = Pool(), random.Random(seed)
    for _ in range(180):
        # As the mean of 100 requests varies over a router's window.
        pool.run(10, rng.gauss(3.7, 0.37), rng.gauss(3.7, 0.37))
    assert pool.prefill in (3, 4)
    assert sum(at_s > 60 for at_s, _ in pool.changes) <= 1


@pytest.mark.heavy
def test_traffic_that_swings_is_followed_ever_less_often():
    pool = Pool()
    for _ in range(45):
        pool.run(20, 5, 2)
        pool.run(20, 2, 5)
    moves = sorted({(at_s, each.to_role) for at_s, each in pool.changes})
    reversals_s = [b[0] - a[0] for a, b in pairwise(moves) if a[1] != b[1]]
    assert min(reversals_s) >= LEAST_REVERSAL_S
    assert len(reversals_s) <= 15


def test_a_router_that_lags_causes_no_second_change():
    pool = Pool(lags_s=(6, 0, 1))
    assert pool.run(60, 3, 5) == 3
    assert (len(pool.changes), pool.policy.requested_roles) == (3, {})


def test_a_change_that_is_not_carried_out_is_decided_again():
    pool = Pool()
    pool.is_deaf = True
    assert pool.run(14, 1, 7) == 0
    assert len(pool.changes) == 1
    pool.run(20, 1, 7)
    assert len(pool.changes) == 2


def test_a_pool_grows_for_traffic_that_no_roles_can_serve_and_not_for_wrong_roles():
    def wanted(prefill, decode, *, settling_s=1):
        pool = Pool()
        pool.run(settling_s, prefill, decode)
        pool.backlog = Backlog(queued_tokens=400_000)
        pool.run(1, prefill, decode)
        reports = pool.policy.for_scaling(pool.now_s, pool.reports)
        return Scaler().decide(0, pool.rules, {"gpus": Size(8, 32, 8, 8)}, reports)["gpus"].replicas

    # Unsplit, this traffic would fill more than all eight workers.
    assert RoleModel(flow(4, 2), CAPACITY, "auto", 20).utilization(0, 8) > 1
    assert wanted(3.9, 2) == 8
    assert wanted(7.9, 3.9) == 15
    # A backlog counts again once the roles are right, or if they are too idle to have caused it.
    assert wanted(3.9, 2, settling_s=60) > 8
    assert wanted(2.5, 0.1) > 8
