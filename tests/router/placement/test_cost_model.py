"""Which route wins, given the loads that the workers report."""

import random

import pytest

from protocol import worker_pb2 as pb
from protocol.step_costs import assumed_step_costs
from router.fleet.fleet import Fleet
from router.placement.placement import Placement
from router.placement.request import PlacementRequest
from router.settings import SloSettings

PROMPT_TOKENS = 4096
TOTAL_BLOCKS = 16_384


def route_among(mean_reply_tokens=256, **loads):
    """Each keyword names a worker, and a name that starts with `prefill` gives it that role."""
    fleet = Fleet(lambda: 0)
    for name, load in loads.items():
        hello = pb.Hello(
            worker_id=name,
            role="prefill" if name.startswith("prefill") else "decode",
            layout=pb.KvLayout(block_tokens=32, block_bytes=4 << 20),
            max_context_tokens=131_072,
            total_blocks=TOTAL_BLOCKS,
            step_tokens=2048,
            max_sequences=512,
        )
        fleet.add(pb.Frame(hello=hello, load=load), lambda _: None)
    slo = SloSettings(ttft_ms=500, tpot_ms=50)
    request = PlacementRequest(PROMPT_TOKENS, PROMPT_TOKENS + 256, keys=[], reply_tokens=256)
    placement = Placement(fleet, "auto", slo, 32, random.Random(0))
    placement.replies.mean_tokens = mean_reply_tokens
    return placement.route(request)


def load(queued_prompts, gap_ms=0, streams=0):
    return pb.Load(
        active_requests=streams + queued_prompts,
        queued_tokens=queued_prompts * PROMPT_TOKENS,
        context_tokens=streams * PROMPT_TOKENS,
        token_gap_s=gap_ms / 1e3,
        step_costs=assumed_step_costs(),
    )


def test_prompts_do_not_pile_up_on_the_worker_whose_last_tokens_were_a_little_quicker():
    route = route_among(quicker=load(2, 45.5, streams=70), free=load(0, 46, streams=70))
    assert route.decode.worker.id == "free"


def test_prompts_go_to_the_prefill_worker_while_it_keeps_up():
    route = route_among(prefill=load(2), decode=load(0, 47, streams=70))
    assert (route.prefill.worker.id, route.misses_ttft) == ("prefill", False)


def test_a_prompt_does_not_join_a_hopeless_prefill_queue_to_save_streams_a_short_pause():
    route = route_among(prefill=load(10), decode=load(0, 48, streams=70))
    assert (route.prefill, route.misses_ttft, route.misses_tpot) == (None, False, True)


@pytest.mark.parametrize(("free_share", "has_room"), [(0.2, True), (0.03, False)])
def test_long_replies_keep_only_a_little_of_the_cache_free_to_grow_into(free_share, has_room):
    busy = load(0, streams=70)
    busy.used_blocks = round((1 - free_share) * TOTAL_BLOCKS)
    assert (route_among(mean_reply_tokens=8192, decode=busy).room_wait_s == 0) == has_room


@pytest.mark.parametrize("lighter", ["a", "b"])
def test_streams_are_spread_even_if_no_cost_of_context_has_been_measured(lighter):
    loads = {name: load(0, 20, streams=40 if name == lighter else 60) for name in "ab"}
    for each in loads.values():
        each.step_costs.context_token_s = 0
    route = route_among(prefill=load(0), **loads)
    assert (route.prefill.worker.id, route.decode.worker.id) == ("prefill", lighter)
