import pytest

from protocol import worker_pb2 as pb
from tests.support.workers import hand_off, make_order, random_prompt
from tests.trtllm_standin.model import greedy_reply
from tests.worker.engines.trtllm.helpers import (
    executor_of,
    features_of,
    guided_order,
    only_1_2,
    only_1_3,
)
from worker.settings import SpeculationSettings

PROMPT = random_prompt(40)


async def reply(worker, generated=(), prompt=PROMPT, **sampling):
    return (await worker.run(make_order(prompt, generated, **sampling))).tokens


async def test_each_token_of_the_librarys_growing_output_is_reported_once(decode):
    assert await reply(decode) == greedy_reply(PROMPT, 12)


async def test_with_no_stop_token_nothing_stops_a_reply(decode):
    assert await reply(decode, logit_bias={0: 100}) == [0] * 12


async def test_a_second_stop_token_is_reported(decode):
    tokens = await reply(decode)
    stopped = await decode.run(make_order(PROMPT, stop_token_ids=[2, tokens[3]]))
    assert stopped.tokens == tokens[: tokens.index(tokens[3]) + 1]
    assert stopped.ending.reason == pb.Ending.STOP


@pytest.mark.parametrize("split", [False, True])
async def test_min_tokens_bans_every_stop_token_and_no_longer_than_it_says(prefill, decode, split):
    options = {"stop_token_ids": [2, 7], "logit_bias": {7: 100}, "min_tokens": 5}
    if split:
        first, rest = await hand_off(prefill, decode, PROMPT, **options)
        tokens = first.tokens + rest.tokens
    else:
        tokens = await reply(decode, **options)
    assert tokens == [*(await reply(decode))[:5], 7]


async def test_a_top_p_of_zero_is_not_greedy(decode):
    assert await reply(decode, temperature=2.0, top_p=0) != await reply(decode)


@pytest.mark.parametrize("sampling", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-30}])
async def test_the_narrowest_sampling_is_greedy(decode, sampling):
    assert await reply(decode, **{"temperature": 2.0} | sampling) == await reply(decode)


@only_1_3
async def test_a_continuation_does_not_replay_the_draws_of_its_seed(prefill, decode):
    # So hot that the draw alone picks the token's rank.
    options = {"temperature": 100.0, "seed": 2**64 - 1, "seeded": True}
    first, rest = await hand_off(prefill, decode, PROMPT, **options)
    await reply(decode, first.tokens + rest.tokens[:3], **options)
    requests = [executor_of(prefill).history[-1], *list(executor_of(decode).history)[-2:]]
    assert len({request.sampling.seed for request in requests}) == 3


@only_1_3
async def test_every_seed_fits_the_librarys_signed_tensor(decode):
    for seed in range(8):
        assert len(await reply(decode, temperature=1.0, seed=seed, seeded=True, max_tokens=2)) == 2


@only_1_3
async def test_penalties_count_the_reply_alone_across_a_hand_off_and_a_resume(prefill, decode):
    prompt, options = list(range(300, 316)), {"presence_penalty": 50.0, "max_tokens": 24}
    tokens = await reply(decode, prompt=prompt, **options)
    assert len(set(tokens)) == 24
    assert set(tokens[:8]) & set(prompt)
    assert await reply(decode, tokens[:12], prompt=prompt, **options) == tokens[12:]
    first, rest = await hand_off(prefill, decode, prompt, **options)
    assert first.tokens + rest.tokens == tokens


@only_1_2
async def test_penalties_are_refused_where_the_sampler_would_ignore_them(start):
    order = make_order(PROMPT, presence_penalty=50.0, max_tokens=24)
    refused = await (await start("decode")).run(order)
    assert refused.ending.reason == pb.Ending.REJECTED
    cpp = await start("decode", pool={"engine_args": {"sampler_type": "TRTLLMSampler"}})
    assert len(set((await cpp.run(order)).tokens)) == 24


async def test_min_p_is_applied_or_refused_and_never_ignored(start, decode, line):
    options = {"temperature": 2.0, "min_p": 0.9999}
    if line == "1.2":
        assert "min_p" in (await decode.run(make_order(PROMPT, **options))).ending.detail
        decode = await start("decode", pool={"engine_args": {"sampler_type": "TRTLLMSampler"}})
    assert await reply(decode, **options) == greedy_reply(PROMPT, 12)


@only_1_3
async def test_a_seed_is_sent_only_if_the_client_chose_it_or_a_grammar_may_need_it(decode):
    orders = [make(PROMPT, temperature=1.0) for make in (make_order, guided_order)]
    seeds = []
    for order in orders:
        await decode.run(order)
        seeds.append(executor_of(decode).history[-1].sampling.seed)
    assert [seed is None for seed in seeds] == [True, False]


async def test_min_tokens_is_refused_by_name_where_the_model_draws_for_itself(start):
    decode = await start("decode", pool={"speculation": SpeculationSettings("mtp")})
    ending = (await decode.run(make_order(PROMPT, min_tokens=4, stop_token_ids=[2]))).ending
    assert ending.reason == pb.Ending.REJECTED
    assert "min_tokens" in ending.detail


@only_1_3
@pytest.mark.parametrize("extra", [{}, {"enable_penalty": False}])
async def test_speculation_applies_penalties_unless_they_are_turned_off(start, extra):
    pool = {"speculation": SpeculationSettings("mtp"), "engine_args": {"speculative_config": extra}}
    decode = await start("decode", pool=pool)
    assert (pb.FEATURE_PENALTIES in features_of(decode)) == (not extra)
    tokens = await reply(decode, presence_penalty=50.0, max_tokens=24)
    assert len(set(tokens)) == (0 if extra else 24)


async def test_prompt_logprobs_are_not_declared(decode):
    assert pb.FEATURE_PROMPT_LOGPROBS not in features_of(decode)


@pytest.mark.parametrize("alternatives", [0, 3])
async def test_logprobs_are_the_same_across_a_hand_off(prefill, decode, line, alternatives):
    whole = await prefill.run(make_order(PROMPT, top_logprobs=alternatives))
    first, rest = await hand_off(prefill, decode, PROMPT, top_logprobs=alternatives)
    assert first.logprobs[0].logprob == whole.logprobs[0].logprob < 0
    assert [each.logprob for each in rest.logprobs] == [e.logprob for e in whole.logprobs[1:]]
    for token, scored in zip(whole.tokens, whole.logprobs, strict=True):
        assert len(scored.top_token_ids) == alternatives
        assert scored.top_token_ids[:1] == [token][:alternatives]
    assert bool(rest.starts[0].transferred_tokens) == (line == "1.3")


@only_1_3
async def test_a_drawn_token_outside_the_likeliest_has_its_own_logprob(decode):
    outcome = await decode.run(make_order(PROMPT, temperature=5.0, top_logprobs=1))
    assert all(len(each.top_logprobs) == 1 for each in outcome.logprobs)
    assert any(each.logprob < each.top_logprobs[0] for each in outcome.logprobs)


@only_1_2
async def test_sampled_logprobs_are_refused_where_the_drawn_token_has_none(decode):
    outcome = await decode.run(make_order(PROMPT, temperature=5.0, top_logprobs=1))
    assert outcome.ending.reason == pb.Ending.REJECTED
    assert "temperature 0" in outcome.ending.detail


async def test_a_guided_reply_that_cannot_be_drawn_again_fails_openly(decode):
    assert pb.FEATURE_GRAMMAR_RESUME not in features_of(decode)
    outcome = await decode.run(guided_order(PROMPT, [5, 6]))
    assert (outcome.tokens, outcome.ending.reason) == ([], pb.Ending.FAILED)


async def test_a_schema_that_does_not_compile_is_rejected_and_not_logged(decode, caplog):
    outcome = await decode.run(guided_order(PROMPT, schema="{private"))
    assert outcome.ending.reason == pb.Ending.REJECTED
    assert "private" not in outcome.ending.detail + caplog.text
    decode.server.engine.check_health()


@pytest.mark.parametrize(("kind", "value"), [("regex", "a+"), ("json_object", True)])
async def test_each_kind_of_grammar_reaches_the_library(decode, kind, value):
    order = make_order(PROMPT, stop_token_ids=[2])
    setattr(order.grammar, kind, value)
    await decode.run(order)
    assert getattr(executor_of(decode).history[-1].sampling.guided_decoding, kind) == value
