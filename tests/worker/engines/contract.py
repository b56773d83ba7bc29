"""What every engine must do, checked through a real worker's gRPC stream."""

import asyncio

import pytest

from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from tests.support.waiting import eventually
from tests.support.workers import BLOCK_TOKENS, hand_off, make_order, random_prompt


class EngineContract:
    """Subclass it, with a fixture `spec_for` that gives a function (role, transfer=None) -> spec.

    The model needs a vocabulary of 512 tokens and a context of 1,024, or more.
    """

    block_tokens = BLOCK_TOKENS
    # Whether a seeded draw is the same on whichever worker makes it.
    draws_by_position = True

    @pytest.fixture
    async def prefill(self, connect, spec_for):
        # An engine that cannot release held blocks early has them back after this long.
        return await connect(spec_for("prefill", transfer={"lease_s": 3}))

    @pytest.fixture
    async def decode(self, connect, spec_for):
        return await connect(spec_for("decode", transfer={"lease_s": 3}))

    async def test_an_order_gets_one_start_its_tokens_and_one_ending(self, decode):
        outcome = await decode.run(make_order(random_prompt(20), max_tokens=9))
        assert len(outcome.starts) == 1
        assert len(outcome.tokens) == 9
        assert outcome.ending.reason == pb.Ending.LENGTH
        await decode.wait_until_idle()

    @pytest.mark.parametrize(("blocks", "more"), [(0, 1), (1, -1), (1, 0), (1, 1), (9, 5)])
    async def test_a_hand_off_gives_the_tokens_of_one_worker(self, prefill, decode, blocks, more):
        prompt = random_prompt(blocks * self.block_tokens + more)
        first, rest = await hand_off(prefill, decode, prompt)
        assert len(first.tokens) == 1
        assert rest.starts[0].transferred_tokens == len(prompt)
        assert rest.starts[0].cached_tokens == 0
        assert decode.load.computed_prompt_tokens == 0
        assert first.tokens + rest.tokens == (await prefill.run(make_order(prompt))).tokens
        await prefill.wait_until_idle()
        await decode.wait_until_idle()

    async def test_a_first_token_that_ends_the_order_is_not_handed_off(self, prefill):
        prompt = random_prompt(20)
        limited = await prefill.run(make_order(prompt, prefill_only=True, max_tokens=1))
        stopped = await prefill.run(
            make_order(prompt, prefill_only=True, stop_token_ids=limited.tokens)
        )
        assert (limited.ending.reason, stopped.ending.reason) == (pb.Ending.LENGTH, pb.Ending.STOP)
        assert stopped.tokens == limited.tokens
        assert prefill.load.leases == 0
        await prefill.wait_until_idle()

    async def test_a_stop_token_is_reported_and_ends_the_order(self, decode):
        prompt = random_prompt(20)
        tokens = (await decode.run(make_order(prompt))).tokens
        stopped = await decode.run(make_order(prompt, stop_token_ids=[tokens[5]]))
        assert stopped.tokens == tokens[: tokens.index(tokens[5]) + 1]
        assert stopped.ending.reason == pb.Ending.STOP

    async def test_min_tokens_holds_across_a_hand_off(self, prefill, decode):
        prompt = random_prompt(20)
        stop = (await prefill.run(make_order(prompt))).tokens[0]
        first, rest = await hand_off(prefill, decode, prompt, stop_token_ids=[stop], min_tokens=6)
        tokens = first.tokens + rest.tokens
        assert len(tokens) > 6
        assert stop not in tokens[:6]

    async def test_a_stream_resumes_from_its_tokens(self, prefill, decode):
        prompt = random_prompt(40)
        tokens = (await prefill.run(make_order(prompt))).tokens
        resumed = await decode.run(make_order(prompt, tokens[:5]))
        assert resumed.tokens == tokens[5:]
        assert resumed.ending.reason == pb.Ending.LENGTH

    async def test_a_seed_decides_a_sampled_reply(self, prefill, decode):
        prompt, sampling = random_prompt(20), {"temperature": 1.5, "seed": 7, "seeded": True}
        tokens = (await prefill.run(make_order(prompt, **sampling))).tokens
        assert (await prefill.run(make_order(prompt, **sampling))).tokens == tokens
        assert (await prefill.run(make_order(prompt, **sampling | {"seed": 8}))).tokens != tokens
        if self.draws_by_position:
            first, rest = await hand_off(prefill, decode, prompt, **sampling)
            assert first.tokens + rest.tokens == tokens

    async def test_a_ticket_that_is_garbage_is_a_cache_miss(self, prefill, decode):
        prompt = random_prompt(40)
        tokens = (await prefill.run(make_order(prompt))).tokens
        rest = await decode.run(make_order(prompt, tokens[:1], ticket=b"\xff not a ticket"))
        assert rest.tokens == tokens[1:]

    @pytest.mark.parametrize("fault", ["lease expired", "holder gone"])
    async def test_a_ticket_that_leads_nowhere_is_a_cache_miss(self, connect, spec_for, fault):
        transfer = {"lease_s": 0.5, "timeout_s": 2}
        prefill = await connect(spec_for("prefill", transfer=transfer))
        decode = await connect(spec_for("decode", transfer=transfer))
        prompt = random_prompt(40)
        tokens = (await prefill.run(make_order(prompt))).tokens
        first = await prefill.run(make_order(prompt, prefill_only=True))
        if fault == "holder gone":
            await prefill.server.close()
        else:
            await prefill.wait_until_idle()
        rest = await decode.run(make_order(prompt, first.tokens, ticket=first.ending.ticket))
        assert first.tokens + rest.tokens == tokens
        assert rest.starts[0].transferred_tokens == 0
        await decode.wait_until_idle()

    async def test_cancelling_at_any_stage_leaves_nothing_behind(self, prefill, decode):
        first = await prefill.run(make_order(random_prompt(50), prefill_only=True))
        ticket = first.ending.ticket
        reading = decode.start(make_order(random_prompt(50), first.tokens, ticket=ticket))
        decode.send(pb.Command(cancel=reading.order_id))
        prefill.send(pb.Command(release=first.order_id))
        queued = prefill.start(make_order(random_prompt(300), prefill_only=True))
        prefill.send(pb.Command(cancel=queued.order_id))
        running = decode.start(make_order(random_prompt(20), max_tokens=1000))
        await eventually(lambda: running.tokens)
        for _ in range(2):
            decode.send(pb.Command(cancel=running.order_id))
        for worker in (prefill, decode):
            assert (
                await worker.run(make_order(random_prompt(5)))
            ).ending.reason == pb.Ending.LENGTH
            await worker.wait_until_idle()
        assert (reading.ending, queued.ending, running.ending) == (None, None, None)

    async def test_cached_blocks_are_announced_under_our_keys_and_reused(self, decode):
        prompt = random_prompt(3 * self.block_tokens + 5)
        cold = await decode.run(make_order(prompt))
        keys = block_keys(prompt, self.block_tokens, root_key())
        await eventually(lambda: decode.cached_keys >= set(keys))
        warm = await decode.run(make_order(prompt))
        assert cold.starts[0].cached_tokens == 0
        assert warm.starts[0].cached_tokens >= 3 * self.block_tokens
        assert warm.tokens == cold.tokens

    async def test_a_salt_keeps_caches_apart(self, decode):
        prompt = random_prompt(3 * self.block_tokens + 5)
        await decode.run(make_order(prompt, cache_salt="a"))
        salted = block_keys(prompt, self.block_tokens, root_key("a"))
        await eventually(lambda: decode.cached_keys >= set(salted))
        assert not decode.cached_keys & set(block_keys(prompt, self.block_tokens, root_key()))
        assert (await decode.run(make_order(prompt, cache_salt="b"))).starts[0].cached_tokens == 0

    async def test_requests_that_run_together_give_the_tokens_they_give_alone(
        self, prefill, decode
    ):
        prompts = [random_prompt(length) for length in (3, 17, 33, 64, 90, 130)]
        together = await asyncio.gather(*(hand_off(prefill, decode, each) for each in prompts))
        for prompt, (first, rest) in zip(prompts, together, strict=True):
            assert first.tokens + rest.tokens == (await prefill.run(make_order(prompt))).tokens
        prefill.server.engine.check_health()
        decode.server.engine.check_health()
