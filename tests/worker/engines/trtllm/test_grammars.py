"""The router's grammars, on a stand-in whose `llguidance` backend is the real llguidance."""

import json

import pytest
from tokenizers import Tokenizer

from protocol import worker_pb2 as pb
from router.generation.call_grammars import CallGrammar
from router.generation.grammars import Constraint
from router.generation.tools import Function, ToolUse
from tests.support.replies import shape_of
from tests.support.word_model import EOS, save_byte_tokenizer, save_weightless_model
from tests.support.workers import make_order
from tests.worker.engines.trtllm.helpers import executor_of, features_of, llm_of, only_1_3

# Each worker starts the process that checks its grammars.
pytestmark = pytest.mark.heavy
PROMPT = list(range(40, 80))
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Cork", "Oslo"]}},
    "required": ["port"],
    "additionalProperties": False,
}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SHAPE = shape_of("hermes")


@pytest.fixture
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


@pytest.fixture
def markers(tokenizer):
    return {marker: tokenizer.token_to_id(marker) for marker in MARKERS}


@pytest.fixture
def model(tmp_path):
    return save_byte_tokenizer(save_weightless_model(tmp_path), MARKERS)


def guided(grammar, bias, *generated, **options):
    order = make_order(
        PROMPT, generated, stop_token_ids=[EOS], logit_bias=bias, max_tokens=400, **options
    )
    order.grammar.CopyFrom(grammar)
    return order


async def test_a_guided_answer_follows_reasoning_across_a_hand_off(
    start, model, tokenizer, markers
):
    prefill, decode = await start("prefill", model), await start("decode", model)
    assert pb.FEATURE_LARK in features_of(decode)
    constraint = Constraint("response_format", SCHEMA)
    grammar = constraint.grammar_after_thought(SHAPE.thought, markers, opened=True)
    bias = {markers["</think>"]: 0.1}
    first = await prefill.run(guided(grammar, bias, prefill_only=True))
    rest = await decode.run(guided(grammar, bias, *first.tokens, ticket=first.ending.ticket))
    assert (rest.starts[0].transferred_tokens, rest.ending.reason) == (40, pb.Ending.STOP)
    thought, _, answer = tokenizer.decode(first.tokens + rest.tokens).rpartition("</think>")
    assert thought
    assert answer.strip() in ('{"port": "Cork"}', '{"port": "Oslo"}')


@only_1_3
async def test_a_strict_tool_is_held_to_its_schema_under_auto(start, model, tokenizer, markers):
    decode = await start("decode", model)
    use = ToolUse([], [Function("sail", SCHEMA, True)], False, True, frozenset())
    calls = CallGrammar(use, None, markers, starts_in_thought=False)
    grammar = calls.when_called(SHAPE.tool_formats)
    outcome = await decode.run(guided(grammar, {markers["<tool_call>"]: 1, EOS: -1}))
    _, _, call = tokenizer.decode(outcome.tokens).partition("<tool_call>")
    call = json.loads(call.removesuffix("</tool_call>"))
    assert call in [{"name": "sail", "arguments": {"port": port}} for port in ("Cork", "Oslo")]
    plain = await decode.run(guided(grammar, {tokenizer.token_to_id("x"): 2}))
    assert tokenizer.decode(plain.tokens) == "x" * 400


@only_1_3
async def test_a_bad_grammar_never_reaches_the_library(start, model):
    decode = await start("decode", model)
    requests = len(executor_of(decode).history)
    ending = (await decode.run(guided(pb.Grammar(regex="(unclosed"), {}))).ending
    assert ending.reason == pb.Ending.REJECTED
    assert "cannot be used" in ending.detail
    assert len(executor_of(decode).history) == requests


@only_1_3
@pytest.mark.parametrize("cause", ["asked for", "a token beyond the model's"])
async def test_xgrammar_serves_where_llguidance_cannot(start, model, tokenizer, cause):
    pool = {"engine_args": {"guided_decoding_backend": "xgrammar"}}
    if cause != "asked for":
        pool = {}
        save_weightless_model(model, vocab_size=tokenizer.get_vocab_size() - 1)
        tokenizer.save(str(model / "tokenizer.json"))
    decode = await start("decode", model, pool=pool)
    assert llm_of(decode).args.guided_decoding_backend == "xgrammar"
    assert features_of(decode) & {pb.FEATURE_GRAMMAR, pb.FEATURE_LARK} == {pb.FEATURE_GRAMMAR}
