"""A step that is launched before the previous one's tokens are known gives the same replies."""

import threading

import pytest

from protocol import worker_pb2 as pb
from tests.support.workers import make_order, random_prompt
from tests.worker.engines.builtin.replies import EOS, guided
from worker.engines.builtin.grammar.masks import MaskMaker
from worker.engines.builtin.runner import BuiltinRunner
from worker.settings import Batching

pytestmark = pytest.mark.heavy
PROMPT = random_prompt(21)
WORDS = {"type": "array", "items": {"type": "string", "maxLength": 3}, "maxItems": 4}


class Overlapped:
    """Plans every step ahead. A real launch races with `apply`, so both outcomes can be chosen."""

    def __init__(self, *, launches_first):
        self.launches_first = launches_first
        self.steps = self.steps_ahead = 0

    async def __call__(self, scheduler, runner):
        drawn = None
        while (plan := scheduler.plan()) or drawn:
            self.steps += bool(plan)
            self.steps_ahead += bool(plan and drawn)
            if drawn and not self.launches_first:
                yield scheduler.apply(drawn)
            ahead = plan and await runner.run(plan.chunks)
            if drawn and self.launches_first:
                yield scheduler.apply(drawn)
            drawn = ahead


@pytest.fixture(params=[True, False], ids=["launch_first", "apply_first"])
def overlapped(request):
    return Overlapped(launches_first=request.param)


def mixed_orders():
    draw = {"temperature": 1, "seed": 3, "max_tokens": 24, "top_logprobs": 2}
    return [
        make_order(PROMPT, max_tokens=24),
        make_order(PROMPT, top_p=0.9, frequency_penalty=2, logit_bias={40: 9, 41: 9}, **draw),
        make_order(PROMPT, [40, 40, 41], repetition_penalty=0.4, presence_penalty=1, **draw),
        make_order(PROMPT, min_p=0.2, prompt_logprobs=True, **draw),
        # It stops by its second token, with its third step under way.
        make_order(PROMPT, stop_token_ids=[EOS], min_tokens=1, logit_bias={EOS: 100}, **draw),
        guided({"json_schema": WORDS}, PROMPT, presence_penalty=1, **draw),
        guided({"regex": "[a-z]{3}-[0-9]+"}, min_tokens=9, logit_bias={EOS: 100}, **draw),
        guided({"regex": "zz"}, stop_token_ids=[], max_tokens=6),
        # It comes to a dead end after a token.
        guided({"lark": 'start: /[yz]/ never\nnever: never "x"'}),
    ]


def numbers_of(reply):
    scores = [*reply.start.prompt_logprobs, *filter(None, reply.logprobs)]
    return [value for each in scores for value in (each.logprob, *each.top_logprobs)]


@pytest.mark.parametrize(
    "limits",
    [{}, {"batching": Batching(8, 3)}, {"blocks": 30}],
    ids=["together", "in_turns", "preempted"],
)
async def test_replies_are_the_same_with_and_without_overlap(bench, overlapped, limits):
    expected = await bench.run(*mixed_orders())
    actual = await bench.run(*mixed_orders(), steps=overlapped, **limits)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.tokens == theirs.tokens
        assert numbers_of(ours) == pytest.approx(numbers_of(theirs), abs=1e-4)
        assert ours.ending.reason == theirs.ending.reason
        assert ours.ending.detail == theirs.ending.detail
    reasons = {each.ending.reason for each in actual}
    assert reasons == {pb.Ending.LENGTH, pb.Ending.STOP, pb.Ending.REJECTED}
    load = bench.scheduler.load()
    assert (load.used_blocks, bool(load.preemptions)) == (0, "blocks" in limits)
    assert overlapped.steps_ahead > 0.7 * overlapped.steps


async def test_an_order_that_leaves_midway_disturbs_no_other(bench, overlapped):
    expected = await bench.run(*mixed_orders())
    orders = mixed_orders()

    async def steps(scheduler, runner):
        async for report in overlapped(scheduler, runner):
            yield report
            if overlapped.steps == 5:
                scheduler.cancel(orders[1].order_id)
                scheduler.cancel(orders[5].order_id)

    actual = await bench.run(*orders, steps=steps)
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.tokens == theirs.tokens[: 4 if number in (1, 5) else None]
    assert bench.scheduler.load().used_blocks == 0


async def test_masks_are_computed_during_the_forward_pass(bench, overlapped, monkeypatch):
    both = threading.Barrier(2, timeout=10)

    def after_meeting(method):
        def call(*arguments):
            both.wait()
            return method(*arguments)

        return call

    monkeypatch.setattr(MaskMaker, "fill", after_meeting(MaskMaker.fill))
    monkeypatch.setattr(BuiltinRunner, "_hidden", after_meeting(BuiltinRunner._hidden))
    [reply] = await bench.run(guided({"regex": "[a-z]{9}"}, max_tokens=4), steps=overlapped)
    assert (len(reply.tokens), overlapped.steps_ahead) == (4, 3)
