import asyncio
from itertools import pairwise
from statistics import fmean

import pytest

from cluster.tools.simulation.virtual_time import simulate
from cluster.tools.traffic.drive import drive
from cluster.tools.traffic.request import Outcome
from cluster.tools.traffic.summary import summarise
from cluster.tools.traffic.workloads import WORKLOADS, Workload, parse_workload
from protocol.errors import SetupError


def test_a_workload_is_a_name_or_its_lengths():
    assert parse_workload(" Chat ") == parse_workload("4k/256") == Workload(4096, 256)
    assert parse_workload("16K / 512 / 14k") == WORKLOADS["rag"]


@pytest.mark.parametrize("text", ["chta", "4k", "4k/0", "1/2/3", "1/2/0/4", "99999999/1", "-1/2"])
def test_any_other_is_refused(text):
    with pytest.raises(SetupError, match="workload"):
        parse_workload(text)


def test_requests_share_their_documents_alone_and_come_at_the_rate_asked_for():
    requests = Workload(100, 5, shared_tokens=60).requests(400, per_s=8)
    assert len({each.parts[0] for each in requests}) == 16
    assert len({each.parts[1] for each in requests}) == 400
    assert requests[-1].at_s == pytest.approx(50, rel=0.02)


def test_an_agents_turn_extends_the_one_before_it_after_a_pause():
    agent = parse_workload("agent")
    requests = agent.requests(3000, per_s=5)
    turns = [each for each in requests if each.conversation == 1]
    assert len(turns) > 1
    for before, after in pairwise(turns):
        assert after.parts[:-1] == before.parts
        assert after.at_s - before.at_s > 128 * 0.05
    assert all(sum(n for _, n in each.parts) == each.prompt_tokens for each in requests)
    steady = requests[round(5 * agent.ramp_up_s) :]
    assert len(steady) / (steady[-1].at_s - steady[0].at_s) == pytest.approx(5, rel=0.02)
    assert fmean(each.prompt_tokens for each in steady) == pytest.approx(
        agent.prompt_tokens, rel=0.02
    )
    assert max(each.prompt_tokens for each in agent.sample()) == 4096 + 14 * 1024
    assert agent.requests(100, per_s=5) == requests[:100]


def test_a_turn_waits_for_a_late_reply_to_the_turn_before_it():
    async def slow_reply(request):
        outcome = Outcome(asyncio.get_running_loop().time(), error=str(request.conversation))
        await asyncio.sleep(100)
        return outcome

    outcomes = simulate(drive(parse_workload("agent").requests(20, per_s=1), slow_reply))
    sent_s = [each.sent_s for each in outcomes if each.error == "1"]
    assert len(sent_s) > 1
    assert all(later - earlier == pytest.approx(100) for earlier, later in pairwise(sent_s))


def test_the_offered_rate_leaves_out_the_wait_for_the_last_replies():
    outcomes = [Outcome(n / 10, "completed", 1, 30, 5, 0, 5) for n in range(10)]
    assert summarise(outcomes, None).offered_rps == 10


def test_a_summary_counts_refusals_and_misses_against_attainment():
    def done(ttft_s, tpot_s, cached_tokens=0):
        return Outcome(0, "completed", ttft_s, ttft_s + 10 * tpot_s, 100, cached_tokens, 11, 0.5)

    outcomes = [done(0.1, 0.01, 90), done(0.6, 0.01), done(0.2, 0.18), Outcome(0, "rejected")]
    summary = summarise(outcomes, tpot_objective_ms=50)
    assert (summary.completed, summary.rejected, summary.failed) == (3, 1, 0)
    assert (summary.slo_attainment, summary.goodput_rps, summary.hit_rate) == (0.25, 0.5, 0.3)
    assert (summary.ttft_ms.mean, summary.ttft_ms.p50, summary.tpot_ms.p50) == (300, 200, 10)
