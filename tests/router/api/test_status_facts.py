"""What the status page and `baton status` are told: each request, worker and pool as it is."""

import msgspec
import pytest

from cluster.ray.serve_status import lacks_node
from protocol.errors import RequestError
from protocol.worker_pb2 import Hello
from router.control.interface import PoolTarget, Scaling
from router.control.pools import StartUp, pool_statuses
from router.control.serve_messages import problem_in
from router.dispatch.refusals import barred, overloaded, worker_failed
from router.dispatch.request_state import Trace
from router.fleet.departures import KEPT_S, Departures
from router.fleet.worker_view import WorkerView
from router.observability.metrics.activity import describe_activity
from router.observability.metrics.counts import LATEST_PATHS, Counts
from router.observability.metrics.history import Recent
from tests.support.observed import TENANTS, ObservedStack
from worker.draining import drain

SLOW_TO_START = (
    "Deployment 'router' in application 'baton' has 1 replicas that have taken more than 30s to "
    "be scheduled. This may be due to waiting for the cluster to auto-scale or for a runtime "
    "environment to be installed. Resources required for each replica: {}, total resources "
    "available: {}. Use `ray status` for more details."
)


async def test_a_request_that_finds_no_worker_is_refused_and_has_not_also_failed(word_model):
    async with ObservedStack(word_model) as stack:
        await stack.kill("prefill")
        await stack.kill("decode")
        assert (await stack.ask())[0] == 503
        stack.close_slot()
        minute = (await stack.get("/v1/cluster/activity"))["last_minute"]
        metrics = await stack.metrics()
    assert (minute["refusals"], minute["failures"]) == (1, 0)
    # The alert on failing requests still has to fire while no worker is ready.
    assert [n for key, n in metrics.items() if key[:2] == ("requests_total", "failed")] == [1]


@pytest.mark.parametrize(
    ("error", "refusals", "failures"),
    [
        (None, 0, 0),
        (RequestError("a bad request"), 0, 0),
        (overloaded(), 1, 0),
        (barred(), 1, 0),
        (worker_failed("it was lost"), 0, 1),
        (RequestError("internal error", status=500), 0, 1),
    ],
)
def test_no_request_is_both_refused_and_failed(error, refusals, failures):
    counts = Counts()
    counts.count_request("/v1/completions", "user", error)
    assert (sum(counts.refusals.values()), counts.failures) == (refusals, failures)


async def test_hand_offs_leave_out_other_requests_and_outlast_them(word_model):
    async with ObservedStack(word_model) as stack:
        await stack.ask(48)
        # This one ends on the prefill worker, and the rest find no prefill worker.
        await stack.ask(32, max_tokens=1)
        await stack.kill("prefill")
        for _ in range(LATEST_PATHS):
            await stack.ask()
        activity = await stack.get("/v1/cluster/activity")
    assert [each["transferred_tokens"] for each in activity["hand_offs"]] == [48]
    assert [each["prefill_worker"] for each in activity["paths"]] == [None] * LATEST_PATHS


def test_the_hand_offs_of_a_router_of_the_last_release_are_found_among_its_paths():
    paths = [(1, Trace("p", "d")), (2, Trace(None, "d")), (3, Trace("p")), (4, Trace("p", "p"))]
    sent = {"slots": [], "paths": paths, "waiting_requests": 0, "waiting_tokens": 0}
    history = msgspec.json.decode(msgspec.json.encode(sent), type=Recent)
    assert [each["unix_time_s"] for each in describe_activity([history], 5)["hand_offs"]] == [1]


async def test_a_killed_worker_is_listed_as_lost_and_a_drained_one_as_stopped(word_model):
    async with ObservedStack(word_model) as stack:
        prefill, decode = (each.worker_id for each in stack.workers)
        await stack.kill("decode")
        await drain(stack.worker("prefill").worker)
        await stack.kill("prefill")
        cluster = await stack.get("/v1/cluster")
    departed = [(each["id"], each["state"]) for each in cluster["departed_workers"]]
    assert (departed, cluster["workers"]) == ([(prefill, "stopped"), (decode, "lost")], [])
    # Nobody had asked before, and still these pools are not taken for new ones.
    assert [(each["state"], each["starting"]) for each in cluster["pools"]] == [("down", False)] * 2


def test_a_departure_is_listed_once_until_the_worker_returns_or_it_is_old():
    now_s, present = 0, set()
    departures = Departures(lambda: now_s, present)
    for now_s in (0, 5):  # noqa: B007 (the clock reads it)
        departures.add(WorkerView(Hello(worker_id="w"), print))
    now_s = 7
    assert [age_s for _, age_s in departures.recent()] == [2]
    present.add("w")
    assert departures.recent() == []
    present.clear()
    now_s = 5 + KEPT_S
    assert departures.recent() == []


async def test_a_pool_is_starting_until_it_is_whole_unless_its_replicas_cannot_come(word_model):
    async def decode_pool(target):
        stack.control_plane.state = Scaling({"decode": target})
        pool = (await stack.get("/v1/cluster"))["pools"][1]
        return pool["state"], pool["starting"]

    async with ObservedStack(word_model) as stack:
        assert await decode_pool(PoolTarget(2, 2, 2)) == ("degraded", True)
        assert await decode_pool(PoolTarget(2, 2, 2, problem="no node")) == ("degraded", False)
        assert await decode_pool(PoolTarget(1, 2, 1)) == ("ready", False)
        assert await decode_pool(PoolTarget(2, 2, 2)) == ("degraded", False)


async def test_a_pool_whose_worker_is_frozen_is_not_starting(word_model):
    async with ObservedStack(word_model) as stack:
        fleet = stack.router.model.dispatcher.fleet
        fleet.tick(60)
        (pool,) = pool_statuses({"decode": "decode"}, fleet, Scaling())
        assert (pool.state, StartUp([fleet]).is_starting(pool)) == ("down", False)


def test_a_replica_that_any_node_would_suit_never_lacks_room():
    assert problem_in(SLOW_TO_START) == ""
    assert "no node has room" in problem_in(SLOW_TO_START, {"rack": "a"})
    assert "no node has room" in problem_in(SLOW_TO_START.replace("a: {}", 'a: {"GPU": 1}'))


def test_only_a_replica_of_that_pool_with_no_process_lacks_a_node():
    actors = [
        {"Name": "SERVE_REPLICA::baton#decode#a1", "Pid": 77},
        {"Name": "SERVE_REPLICA::baton#decode-far#b2", "Pid": 0},
        {"Name": "SERVE_REPLICA::other#decode#c3", "Pid": 0},
    ]
    assert not lacks_node("baton", "decode", actors)
    assert lacks_node("baton", "decode-far", actors)


async def test_the_root_leads_to_the_status_page_and_a_wrong_path_mentions_it(word_model):
    async with ObservedStack(word_model, tenants=TENANTS) as stack:
        followed = await stack.http.get("/")
        assert (followed.status, followed.url.path) == (200, "/status")
        assert "<title>Baton</title>" in await followed.text()
        assert "/status" in await (await stack.http.get("/", allow_redirects=False)).text()
        missing = await stack.http.get("/dashboard")
        assert missing.status == 404
        assert "/status" in (await missing.json())["error"]["message"]
