import pytest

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
