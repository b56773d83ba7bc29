"""Logprobs, penalties, bias and min_p against transformers, on each device there is."""

import math
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from protocol import worker_pb2 as pb
from tests.support.smollm import smollm_folder
from tests.support.tiny_models import reference_logits
from tests.support.workers import make_order, random_prompt
from tests.worker.engines.builtin.replies import Bench
from worker.engines.builtin.options.penalties import TokenCounts
from worker.engines.builtin.options.rows import Row, RowOptions
from worker.engines.builtin.options.shaping import Shaping, shape, unshaped
from worker.engines.builtin.sampling import Draws, sample
from worker.engines.builtin.sizing import SLICE_ROWS
from worker.engines.builtin.weights import UnquantizedLinear
from worker.engines.paged.runner import Chunk, TokenHistory, pending_token
from worker.settings import Batching

PROMPT = random_prompt(30)
SHAPINGS = [
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.5},
    {"presence_penalty": 2},
    {"presence_penalty": -1.5},
    {"frequency_penalty": -0.7},
    {"logit_bias": {40: 3, 41: 2.5, 0: -100}},
    {"logit_bias": {40: 6, 41: 5}, "repetition_penalty": 1.2, "frequency_penalty": 0.4},
    {"temperature": 0.7, "min_p": 0.3, "seed": 5},
    {"temperature": 2, "min_p": 0.5, "top_p": 0.6, "presence_penalty": 1, "seed": 6},
    {
        "temperature": 1,
        "min_p": 0.2,
        "logit_bias": {2: 100},
        "stop_token_ids": [2],
        "min_tokens": 40,
    },
]


def assert_scored(scores, logits, tokens, alternatives, tolerance=1e-4):
    expected = logits.log_softmax(1)
    for each, row, token in zip(scores, expected, tokens, strict=True):
        top = row.topk(alternatives).values.tolist()
        assert each.logprob == pytest.approx(float(row[token]), abs=tolerance)
        assert list(each.top_logprobs) == pytest.approx(top, abs=tolerance)
        assert row[list(each.top_token_ids)].tolist() == pytest.approx(top, abs=tolerance)


def assert_all_scored(folder, prompt, reply, alternatives, tolerance=1e-4):
    tokens = prompt + reply.tokens
    scores = [*reply.start.prompt_logprobs, *reply.logprobs]
    logits = reference_logits(folder, tokens[:-1])
    assert_scored(scores, logits, tokens[1:], alternatives, tolerance)


def reference_draw(logits, prompt, reply, sampling):
    logits = logits.clone()[None]
    for token, bias in sampling.logit_bias.items():
        logits[0, token] += bias
    repetition = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty or 1.0)
    logits = repetition(torch.tensor([prompt + reply]), logits)
    for token, count in Counter(reply).items():
        logits[0, token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    if len(reply) < sampling.min_tokens:
        logits[0, list(sampling.stop_token_ids)] = -math.inf
    if sampling.min_p:
        kept = MinPLogitsWarper(sampling.min_p)(None, logits / sampling.temperature).isfinite()
        logits[~kept] = -math.inf
    chunk = Chunk(prompt + reply, 0, [], sampling)
    return int(sample(logits, Draws.of([chunk], logits.shape[1])))


async def test_each_option_draws_what_the_reference_does_in_one_batch(bench):
    orders = [make_order(PROMPT, max_tokens=40, **each) for each in [{}, *SHAPINGS]]
    replies = await bench.run(*orders)
    for order, reply in zip(orders, replies, strict=True):
        logits = reference_logits(bench.folder, PROMPT + reply.tokens)[len(PROMPT) - 1 :]
        assert reply.tokens == [
            reference_draw(logits[count], PROMPT, reply.tokens[:count], order.sampling)
            for count in range(40)
        ]
    assert len({tuple(reply.tokens) for reply in replies}) == len(orders)


async def test_logprobs_are_of_the_raw_distribution(bench):
    cases = [(0, {}), (1, {"temperature": 3}), (5, SHAPINGS[6]), (20, SHAPINGS[-1])]
    cases.append((20, {"stop_token_ids": range(400), "min_tokens": 12}))
    orders = [make_order(PROMPT, top_logprobs=count, **each) for count, each in cases]
    plain, *replies = await bench.run(make_order(PROMPT), *orders)
    assert plain.logprobs == [None] * 12
    for (count, _), reply in zip(cases, replies, strict=True):
        logits = reference_logits(bench.folder, PROMPT + reply.tokens[:-1])[len(PROMPT) - 1 :]
        assert_scored(reply.logprobs, logits, reply.tokens, count)
        assert not reply.start.prompt_logprobs


@pytest.mark.parametrize("step_tokens", [1, 7, 512])
async def test_prompts_are_scored_in_any_chunks(bench, step_tokens):
    prompts = [random_prompt(length) for length in (1, 2, 15, 20 if step_tokens == 1 else 300)]
    orders = [make_order(p, top_logprobs=3, prompt_logprobs=True, max_tokens=2) for p in prompts]
    replies = await bench.run(*orders, batching=Batching(step_tokens, min(step_tokens, 4)))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_all_scored(bench.folder, prompt, reply, 3)


async def test_a_prompt_preempted_half_way_is_scored_once(bench):
    stream = make_order([5, 6, 7], max_tokens=30)
    prompt = random_prompt(60)
    scored = make_order(prompt, top_logprobs=2, prompt_logprobs=True, max_tokens=2)
    _, reply = await bench.run(stream, scored, blocks=17, batching=Batching(4, 2))
    load = bench.scheduler.load()
    assert load.preemptions
    assert 63 < load.computed_prompt_tokens < 123
    assert_all_scored(bench.folder, prompt, reply, 2)


async def test_a_long_chunk_is_scored_a_slice_at_a_time(bench, monkeypatch):
    rows, multiply = [], UnquantizedLinear.__call__

    def counting(self, hidden):
        if len(self.weight) == bench.info.vocab_size:
            rows.append(len(hidden))
        return multiply(self, hidden)

    monkeypatch.setattr(UnquantizedLinear, "__call__", counting)
    await bench.run(
        make_order(random_prompt(500), top_logprobs=0, prompt_logprobs=True, max_tokens=1)
    )
    assert (sum(rows), max(rows)) == (500, SLICE_ROWS)


async def test_more_orders_than_a_slice(bench):
    wide = await Bench(
        bench.folder, gpus=bench.spec.gpus, batching=Batching(512, SLICE_ROWS + 2)
    ).open()
    options = {"max_tokens": 4, "top_logprobs": 1, "frequency_penalty": 2, "logit_bias": {9: 5}}
    replies = await wide.run(*(make_order([5], **options) for _ in range(SLICE_ROWS + 2)))
    wide.runner.close()
    [alone] = await bench.run(make_order([5], **options))
    assert {tuple(reply.tokens) for reply in replies} == {tuple(alone.tokens)}
    assert replies[-1].logprobs[-1].logprob == pytest.approx(alone.logprobs[-1].logprob, abs=1e-4)


def test_an_order_that_lost_its_seat_is_counted_afresh():
    counts = TokenCounts(max_sequences=2, vocab_size=5, device=torch.device("cpu"))
    histories = [TokenHistory(make_order([0], frequency_penalty=1), [0]) for _ in range(3)]
    for turns in ([0], [1], [0], [2, 1], [1], [0, 2], [1, 2], [2]):
        rows, shapes = [], unshaped(len(turns))
        for number, history in enumerate(histories[turn] for turn in turns):
            # The history does not have the last token yet.
            last = len(history.tokens) + 1, pending_token(number)
            rows.append(Row(number, RowOptions.of(history), history, *last, ()))
        counts.describe(rows, shapes)
        drawn = torch.tensor(turns) + 1
        shaped = shape(torch.zeros(len(turns), 5), Shaping(shapes, counts.table, None, drawn))
        for row, token in zip(rows, drawn.tolist(), strict=True):
            row.history.tokens.append(token)
            reply = row.history.tokens[1:]
            assert (-shaped[row.number]).tolist() == [reply.count(each) for each in range(5)]


@pytest.mark.parametrize("temperature", [0, 1e-300, 1, 1e300])
async def test_extreme_values_give_tokens_and_leave_others_alone(bench, temperature):
    inf = math.inf
    extremes = [
        {"logit_bias": {9: inf}},
        {"logit_bias": dict.fromkeys(range(511), -inf)},
        {"logit_bias": dict.fromkeys(range(512), -inf), "min_p": 1},
        {"presence_penalty": inf, "frequency_penalty": -inf, "repetition_penalty": inf},
        {"repetition_penalty": 5e-324, "logit_bias": {9: 1e300}, "frequency_penalty": 1e300},
        {"stop_token_ids": range(512), "min_tokens": 12, "min_p": 5e-324},
    ]
    common = {"temperature": temperature, "top_p": 0.9, "top_logprobs": 2}
    orders = [make_order(PROMPT, **common | each) for each in extremes]
    [alone] = await bench.run(make_order(PROMPT))
    plain, *replies = await bench.run(make_order(PROMPT), *orders)
    assert plain.tokens == alone.tokens
    if temperature <= 1:
        assert [replies[0].tokens, replies[1].tokens] == [[9] * 12, [511] * 12]
    for reply in replies:
        assert reply.ending.reason in (pb.Ending.LENGTH, pb.Ending.STOP)
        assert all(token in range(512) for token in reply.tokens)
        assert all(math.isfinite(each.logprob) for each in reply.logprobs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logit_bias", {3: math.nan}),
        ("presence_penalty", math.nan),
        ("frequency_penalty", math.nan),
        ("repetition_penalty", math.nan),
        ("repetition_penalty", -1),
        ("top_logprobs", 2**32 - 1),
    ],
)
async def test_a_meaningless_value_is_rejected_by_name(bench, name, value):
    plain, refused = await bench.run(make_order(PROMPT), make_order(PROMPT, **{name: value}))
    assert len(plain.tokens) == 12
    assert (refused.tokens, refused.ending.reason) == ([], pb.Ending.REJECTED)
    assert name in refused.ending.detail


@pytest.mark.slow
async def test_smollms_logprobs_match_transformers():
    folder = smollm_folder(weights=True)
    smollm = await Bench(folder, batching=Batching(16, 2)).open()
    prompt = list(range(1000, 1040))
    [reply] = await smollm.run(make_order(prompt, top_logprobs=5, prompt_logprobs=True))
    smollm.runner.close()
    assert_all_scored(folder, prompt, reply, 5, tolerance=1e-3)
