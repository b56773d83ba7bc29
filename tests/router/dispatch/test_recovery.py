"""What becomes of requests when workers die, freeze, leave or lose a link, in virtual time."""

import asyncio

import pytest

from protocol.logs import log
from tests.support.simulated import POISON, Cluster, in_virtual_time, now_s, until
from tests.support.workers import random_prompt
from worker import session
from worker.draining import FINISH_S

SAMPLED = {"temperature": 1, "seed": 5}


async def mid_stream(cluster, max_tokens=200, prompt_tokens=300, **options):
    call = cluster.call(random_prompt(prompt_tokens), max_tokens, **options)
    await until(lambda: len(call.times_s) >= 20)
    return call


@pytest.mark.parametrize("sampling", [{}, SAMPLED])
@pytest.mark.parametrize(
    ("fault", "most_gap_s"), [("kill", 0.1), ("freeze", 3), ("cut", 3), ("hang", 4)]
)
@in_virtual_time
async def test_a_stream_goes_on_without_its_decode_worker(fault, most_gap_s, sampling):
    cluster = await Cluster(split="always").start("prefill", "decode", "decode")
    call = await mid_stream(cluster, **sampling)
    victim = call.trace.decode_worker
    undo = getattr(cluster, fault)(victim)
    await call.succeeded()
    assert call.longest_gap_s < most_gap_s
    assert (call.trace.migrations, call.state.cached_tokens) == (1, 0)
    assert call.trace.decode_worker.startswith("decode")
    if undo:
        undo()
        await until(lambda: cluster.routers[0].dispatcher.workers[victim].state == "ready")
    await cluster.settle()


@in_virtual_time
async def test_with_no_other_decode_worker_a_prefill_worker_carries_it():
    cluster = await Cluster(split="always").start("prefill", "decode")
    call = await mid_stream(cluster)
    cluster.kill("decode-1")
    assert (await call.succeeded()).trace.decode_worker == "prefill-0"


@in_virtual_time
async def test_with_no_worker_at_all_a_stream_waits_for_one_but_not_for_ever():
    cluster = await Cluster(resume_wait_s=60).start("decode")
    call = await mid_stream(cluster)
    cluster.kill("decode-0")
    await asyncio.sleep(50)
    assert (await cluster.call([50]).done()).error.code == "not_ready"
    successor = await cluster.add_worker("decode")
    await until(lambda: len(call.times_s) > 40)
    cluster.kill(successor)
    assert (await call.done()).error.code == "worker_failed"
    assert call.ended_s - call.times_s[-1] == pytest.approx(60, abs=1)
    await cluster.settle()


@in_virtual_time
async def test_a_stream_does_not_move_to_another_revision():
    cluster = await Cluster(resume_wait_s=5).start("decode")
    call = await mid_stream(cluster)
    await cluster.add_worker("decode", revision="newer")
    cluster.kill("decode-0")
    assert (await call.done()).error.code == "worker_failed"
    await cluster.call([50]).succeeded()


@in_virtual_time
async def test_a_stream_with_nowhere_to_go_stays_on_a_worker_that_recovers():
    cluster = await Cluster().start("decode")
    call = await mid_stream(cluster)
    thaw = cluster.freeze("decode-0")
    await asyncio.sleep(5)
    newcomer = cluster.call([50])
    await asyncio.sleep(5)
    thaw()
    assert (await call.succeeded()).trace.migrations == 0
    await newcomer.succeeded()


@in_virtual_time
async def test_a_worker_whose_steps_are_long_is_busy_and_not_stuck():
    cluster = await Cluster().start("decode", "decode", prefill_tokens_per_s=50)
    call = await cluster.call(random_prompt(1500)).succeeded()
    assert (call.times_s[0] - call.sent_s > 25, call.trace.migrations) == (True, 0)


@in_virtual_time
async def test_a_worker_whose_step_never_ends_fails_its_health_check():
    cluster = await Cluster().start("decode")
    await mid_stream(cluster)
    cluster.hang("decode-0")
    await asyncio.sleep(10)
    cluster.workers["decode-0"].engine.check_health()
    await asyncio.sleep(30)
    with pytest.raises(RuntimeError, match="does not end"):
        cluster.workers["decode-0"].engine.check_health()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("others", [[], ["prefill"]])
@pytest.mark.parametrize("at_s", [0, 0.05, 0.2, 0.2405, 0.243, 0.25, 0.27])
@in_virtual_time
async def test_a_prefill_worker_can_go_at_any_stage(at_s, others, fault):
    # The prompt takes 0.24 s to compute, and its last chunk 0.03 s to move.
    cluster = await Cluster(split="always", link_gb_per_s=8e-6).start("prefill", "decode", *others)
    call = cluster.call(random_prompt(2000))
    victim = call.state.assignment.worker.id
    await asyncio.sleep(at_s)
    undo = getattr(cluster, fault)(victim)
    await call.succeeded()
    assert call.ended_s - call.sent_s < (1 if fault == "kill" else 5)
    if undo:
        undo()
    await cluster.settle(within_s=61)


@pytest.mark.parametrize("fault", ["kill", "drain"])
@in_virtual_time
async def test_a_decode_worker_can_go_while_its_prompt_is_computed(fault):
    cluster = await Cluster(split="always").start("prefill", "decode", "decode")
    call = cluster.call(random_prompt(2000))
    victim = call.state.next_assignment.worker.id
    cluster.kill(victim) if fault == "kill" else cluster.spawn(cluster.drain(victim))
    await call.succeeded()
    assert call.trace.decode_worker != victim
    assert cluster.computed_tokens() == call.trace.transferred_tokens == 2000
    await cluster.settle()


@in_virtual_time
async def test_a_long_stream_outlives_any_number_of_workers():
    cluster = await Cluster().start("decode", "decode")
    call = await mid_stream(cluster, 400)
    for _ in range(8):
        cluster.kill(call.trace.decode_worker)
        await cluster.add_worker("decode")
        await asyncio.sleep(0.3)
    assert (await call.succeeded()).trace.migrations == 8


@in_virtual_time
async def test_a_request_that_kills_workers_is_stopped_and_those_beside_it_are_not():
    cluster = await Cluster(split="never").start(*["decode"] * 5)
    innocents = [cluster.call(random_prompt(100, seed), 100) for seed in range(30)]
    await asyncio.sleep(0.3)
    poison = [50, POISON, 60]
    assert (await cluster.call(poison).done()).error.code == "worker_failed"
    assert (await cluster.call(poison, seed=9).done()).error.code == "request_barred"
    for call in innocents:
        await call.succeeded()
    assert cluster.deaths == 3
    await cluster.settle()


@in_virtual_time
async def test_a_suspect_is_not_given_the_last_worker():
    cluster = await Cluster(resume_wait_s=10).start(*["decode"] * 3)
    assert (await cluster.call([POISON]).done()).error.code == "worker_failed"
    assert len(cluster.workers) == 1


@in_virtual_time
async def test_a_failed_step_costs_no_stream():
    cluster = await Cluster().start("decode", "decode")
    call = await mid_stream(cluster)
    victim = call.trace.decode_worker
    cluster.workers[victim].runner.fails = True
    assert (await call.succeeded()).trace.migrations == 1
    assert cluster.routers[0].dispatcher.workers[victim].state == "stuck"


@in_virtual_time
async def test_a_bad_link_is_avoided_then_probed_and_restored():
    cluster = await Cluster(split="always").start("prefill", "decode")
    await cluster.call([50]).succeeded()
    mend = cluster.cut("prefill-0", "decode-1")

    async def traffic(seconds):
        calls = []
        for _ in range(2 * seconds):
            calls.append(cluster.call(random_prompt(100, now_s())))
            await asyncio.sleep(0.5)
        return [await call.succeeded() for call in calls]

    first, *later = await traffic(4) + await traffic(60)
    assert first.longest_gap_s < 5
    probes = [call for call in later[7:] if call.trace.prefill_worker]
    assert 2 <= len(probes) <= 4
    mend()
    assert all(call.trace.transferred_tokens for call in (await traffic(90))[-10:])
    await cluster.settle()


@in_virtual_time
async def test_a_dead_router_leaves_nothing_behind():
    cluster = await Cluster(split="always", link_gb_per_s=1e-6).start(
        "prefill", "decode", routers=2
    )
    survivor = cluster.call(random_prompt(50), 300, router=cluster.routers[1])
    for seed in range(6):
        cluster.call(random_prompt(700, seed), 1000)
    await asyncio.sleep(0.4)
    assert cluster.load("prefill-0").leases
    cluster.kill_router(cluster.routers[0])
    await survivor.succeeded()
    await cluster.settle()


@in_virtual_time
async def test_a_draining_worker_finishes_short_streams_and_passes_on_long_ones_with_their_kv():
    cluster = await Cluster().start("decode")
    long = await mid_stream(cluster, 3000, prompt_tokens=2000)
    short = await mid_stream(cluster, 200)
    other = await cluster.add_worker("decode")
    began_s = now_s()
    draining = cluster.spawn(cluster.drain("decode-0"))
    await asyncio.sleep(0.01)
    assert (await cluster.call(long.prompt).succeeded()).trace.decode_worker == other
    assert (await short.succeeded()).trace.migrations == 0
    await draining
    assert now_s() - began_s < FINISH_S + 2
    await long.succeeded()
    assert (long.trace.migrations, long.trace.decode_worker) == (1, other)
    assert cluster.load(other).computed_prompt_tokens <= 16
    await cluster.settle()


@in_virtual_time
async def test_the_last_worker_drains_to_the_end_of_its_streams():
    cluster = await Cluster().start("decode")
    call = await mid_stream(cluster, 3000)
    await cluster.drain("decode-0")
    assert (await call.succeeded()).trace.migrations == 0


@in_virtual_time
async def test_a_draining_prefill_worker_serves_its_outstanding_reads():
    cluster = await Cluster(split="always", link_gb_per_s=1e-7).start("prefill", "decode")
    call = cluster.call(random_prompt(500))
    await until(lambda: call.times_s)
    await cluster.drain("prefill-0")
    assert (await call.succeeded()).trace.transferred_tokens == 500
    assert call.longest_gap_s > 2


@pytest.mark.parametrize("at_s", [0, 0.001, 0.1, 0.2405, 0.25, 0.3])
@in_virtual_time
async def test_a_client_can_leave_at_any_stage(at_s):
    cluster = await Cluster(split="always", link_gb_per_s=8e-6).start("prefill", "decode")
    call = cluster.call(random_prompt(2000), 1000)
    await asyncio.sleep(at_s)
    call.leave()
    cluster.routers[0].dispatcher.cancel(call.state)
    await cluster.settle(within_s=1.5)
    await call.done()


@pytest.mark.parametrize("ends_by", ["limit", "stop token"])
@in_virtual_time
async def test_a_first_token_that_ends_the_request_frees_both_workers(ends_by):
    cluster = await Cluster(split="always").start("prefill", "decode")
    call = await cluster.call(random_prompt(2000), 1).succeeded()
    if ends_by == "stop token":
        call = await cluster.call(call.prompt, stop_token_ids=call.state.generated).succeeded()
    assert (len(call.state.generated), call.trace.decode_worker) == (1, None)
    await cluster.settle(within_s=1.5)


@in_virtual_time
async def test_a_copy_that_outlasts_its_lease_renews_it():
    cluster = Cluster(split="always", link_gb_per_s=4e-8, transfer={"lease_s": 2})
    await cluster.start("prefill", "decode")
    call = await cluster.call(random_prompt(500)).succeeded()
    assert (call.longest_gap_s > 6, call.trace.transferred_tokens) == (True, 500)


@in_virtual_time
async def test_pools_that_cannot_pair_are_kept_apart_and_the_field_is_named(caplog):
    log.setLevel("WARNING")
    cluster = Cluster(split="always")
    await cluster.add_worker("prefill", revision="newer")
    await cluster.start("decode")
    assert (await cluster.call(random_prompt(500)).succeeded()).trace.prefill_worker is None
    assert "revision differs" in caplog.text


@pytest.mark.parametrize("lost_by", ["router", "worker"])
@in_virtual_time
async def test_an_index_that_missed_events_is_mended(lost_by, monkeypatch):
    cluster = await Cluster().start("decode")
    with monkeypatch.context() as patch:
        if lost_by == "worker":
            patch.setattr(session, "_MAX_UNSENT_KEYS", 1)
        else:
            patch.setattr(session.RouterSession, "add_event", lambda *_: None)
        await cluster.call(random_prompt(100)).succeeded()
    if lost_by == "router":
        assert cluster.leftovers() == ["router-1 has a wrong index of decode-0"]
        await cluster.call(random_prompt(200)).succeeded()
    await cluster.settle()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("fault", "apart_s"), [("kill", 0), ("freeze", 0), ("freeze", 0.3)])
@in_virtual_time
async def test_half_of_the_workers_can_go_together(fault, apart_s, seed):
    cluster = await Cluster(seed=seed).start(*["decode"] * 12)
    calls = [cluster.call(random_prompt(50, n), 100) for n in range(36)]
    await asyncio.sleep(0.3)
    for worker_id in list(cluster.workers)[:6]:
        getattr(cluster, fault)(worker_id)
        await asyncio.sleep(apart_s)
    for call in calls:
        await call.succeeded()


@pytest.mark.parametrize("fault", ["connections reset", "node lost"])
@in_virtual_time
async def test_streams_outlive_the_loss_of_every_worker_at_once(fault):
    cluster = await Cluster().start("prefill", "decode")
    calls = [cluster.call(random_prompt(100, n), 200) for n in range(8)]
    await asyncio.sleep(0.5)
    if fault == "connections reset":
        cluster.break_streams(cluster.routers[0].id)
    else:
        cluster.kill("decode-1")
        cluster.kill("prefill-0")
        await asyncio.sleep(5)
        await cluster.add_worker("decode")
    for call in calls:
        await call.succeeded()


@in_virtual_time
async def test_a_stream_that_waits_for_its_revision_holds_up_no_new_request():
    cluster = await Cluster().start("decode", "decode", revision="old")
    for seed in range(2):
        cluster.call(random_prompt(100, seed), 1500)
    await cluster.add_worker("decode", revision="new")
    cluster.spawn(cluster.drain("decode-0"))
    await asyncio.sleep(0.5)
    cluster.kill("decode-1")
    await asyncio.sleep(0.5)
    call = await cluster.call(random_prompt(100, 9)).succeeded()
    assert call.ended_s - call.sent_s < 1


@in_virtual_time
async def test_while_the_long_pool_restarts_a_long_request_is_neither_invalid_nor_cut_short():
    cluster = Cluster()
    await cluster.add_worker("decode", name="short", max_context_tokens=2048)
    await cluster.start("decode")
    cluster.kill("decode-1")
    await asyncio.sleep(0.5)
    assert (await cluster.call(random_prompt(5000)).done()).error.status == 503
    assert (await cluster.call(random_prompt(2040), 0, expected=[0]).done()).error.status == 503
