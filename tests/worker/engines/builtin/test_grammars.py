"""Guided replies of a model that knows no JSON, on each device there is."""

import asyncio
import json
import math
import re
from unittest.mock import Mock

import jsonschema
import psutil
import pytest

from protocol import worker_pb2 as pb
from protocol.model import ModelSource, load_tokenizer
from protocol.tokens import order_tokens
from tests.support.tiny_models import save_byte_tokenizer, save_tiny_model
from tests.support.waiting import eventually
from tests.support.word_model import save_word_tokenizer
from tests.worker.engines.builtin.replies import EOS, Bench, guided
from worker.engines.builtin.grammar import compiler as compiling
from worker.engines.builtin.grammar import masks
from worker.engines.builtin.grammar.compiler import MAX_GRAMMAR_BYTES, GrammarCompiler
from worker.engines.paged.runner import GrammarError, TokenHistory

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "é", None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
TREE = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}


@pytest.fixture
def tokenizer(bench):
    return load_tokenizer(bench.folder)


@pytest.fixture
def texts(bench, tokenizer):
    async def texts(grammar, count=8, **sampling):
        orders = [guided(grammar, temperature=1, seed=seed, **sampling) for seed in range(count)]
        replies = await bench.run(*orders)
        assert {(each.tokens[-1], each.ending.reason) for each in replies} == {
            (EOS, pb.Ending.STOP)
        }
        # The model's spare tokens would decode to nothing.
        assert max(max(each.tokens) for each in replies) < tokenizer.get_vocab_size() < 512
        return [tokenizer.decode(each.tokens[:-1], skip_special_tokens=False) for each in replies]

    return texts


def history_of(order):
    return TokenHistory(order, order_tokens(order))


def chained_refs(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


async def test_replies_match_a_schema(texts):
    replies = await texts({"json_schema": SCHEMA})
    for reply in replies:
        jsonschema.validate(json.loads(reply), SCHEMA)
    assert len(set(replies)) == len(replies)


async def test_a_recursive_schema(texts, tokenizer):
    replies = await texts({"json_schema": TREE}, logit_bias={tokenizer.token_to_id("]"): 1})
    for reply in replies:
        jsonschema.validate(json.loads(reply), TREE)
    assert any("[[" in reply for reply in replies)


async def test_json_object_gives_an_object(texts, tokenizer):
    brief = {tokenizer.token_to_id(each): bias for each, bias in [('"', 9), ("}", 9)]}
    for reply in await texts({"json_object": True}, logit_bias=brief):
        assert isinstance(json.loads(reply), dict)


async def test_replies_match_a_regex(texts):
    pattern = "(yes|no)-[0-9]{2,4}"
    assert all(re.fullmatch(pattern, reply) for reply in await texts({"regex": pattern}))


async def test_a_lark_grammar_may_name_special_tokens(texts):
    lark = f"start: <tool_call> call <[4]>\ncall: %json {json.dumps(SCHEMA)}"
    for reply in await texts({"lark": lark}):
        call = re.fullmatch("<tool_call>(.*)</tool_call>", reply, re.DOTALL)[1]
        jsonschema.validate(json.loads(call), SCHEMA)


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ({"json_schema": PAIR}, "[1, 1]"),
        ({"json_schema": PAIR | {"x-guidance": {"whitespace_pattern": " +"}}}, "[1, 1]"),
        (
            {"lark": f'// %json\nstart: "%json \\"" pair\npair: %json {json.dumps(PAIR)}'},
            '%json "[1, 1]',
        ),
    ],
)
async def test_json_has_no_room_for_endless_whitespace(texts, tokenizer, grammar, text):
    blank = [t for t in range(5, tokenizer.get_vocab_size()) if tokenizer.decode([t]).isspace()]
    assert await texts(grammar, 1, logit_bias=dict.fromkeys(blank, 100)) == [text]


@pytest.mark.parametrize(
    "sampling",
    [
        {"min_tokens": 50, "min_p": 0.5},
        {"logit_bias": dict.fromkeys(range(512), -math.inf), "repetition_penalty": math.inf},
        {"logit_bias": {EOS: math.inf, 511: math.inf}, "top_k": 3, "top_p": 0.5},
    ],
)
async def test_no_other_option_overrides_a_grammar(texts, sampling):
    assert await texts({"regex": "aaa"}, 2, **sampling) == ["aaa"] * 2


@pytest.mark.parametrize("text", ["a</s>b", "<tool_call>"])
async def test_text_that_spells_a_special_token_stays_text(bench, tokenizer, text):
    [reply] = await bench.run(guided({"json_schema": {"const": text}}))
    assert json.loads(tokenizer.decode(reply.tokens, skip_special_tokens=True)) == text


async def test_min_tokens_holds_back_a_grammar_that_can_go_on(texts):
    assert await texts({"regex": "z+"}, 1, min_tokens=5, logit_bias={EOS: 100}) == ["zzzzz"]


async def test_any_stop_token_may_end_a_complete_reply_and_none_an_incomplete_one(bench):
    [reply] = await bench.run(guided({"regex": "zz"}, stop_token_ids=[2, 1], logit_bias={1: 100}))
    assert reply.tokens[2:] == [1]


async def test_a_reply_that_nothing_stops_is_padded_with_eos(bench, tokenizer):
    z = tokenizer.token_to_id("z")
    options = {"stop_token_ids": [], "max_tokens": 6, "logit_bias": {z: 100}}
    whole, resumed = await bench.run(
        guided({"regex": "zz"}, **options), guided({"regex": "z+"}, generated=[z, EOS], **options)
    )
    assert (whole.tokens, resumed.tokens) == ([z, z, *[EOS] * 4], [EOS] * 4)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ({"json_schema": "{private"}, "key must be a string"),
        ({"json_schema": "[]"}, "object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "no text can match"),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "recursion limit"),
        ({"json_schema": chained_refs(15_000)}, "too deeply nested"),
        ({"regex": "a" * MAX_GRAMMAR_BYTES}, "larger than"),
        ({"regex": "(private"}, "unclosed"),
        ({"lark": "start: <private>"}, "unknown special token"),
        ({"lark": "start: %json {private"}, "property name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_grammar_is_refused_with_its_cause(bench, texts, grammar, cause, caplog, capfd):
    with pytest.raises(GrammarError, match=cause):
        await bench.run(guided(grammar))
    assert "private" not in caplog.text + "".join(capfd.readouterr())
    word = re.sub(r"\W", "", cause)
    assert await texts({"regex": word}, 1) == [word]


async def test_nesting_that_schemas_really_have_compiles(bench):
    [reply] = await bench.run(guided({"json_schema": chained_refs(40)}, max_tokens=1))
    assert reply.ending.reason == pb.Ending.LENGTH


async def test_a_grammar_that_takes_minutes_is_given_up_while_others_go_on(bench, texts):
    costly = asyncio.create_task(bench.runner.prepare(history_of(guided({"regex": "a?" * 90_000}))))
    await asyncio.sleep(0)
    assert await texts({"regex": "meanwhile"}, 1) == ["meanwhile"]
    assert not costly.done()
    with pytest.raises(GrammarError, match="too large"):
        await costly


@pytest.mark.parametrize(("limit_s", "compilations"), [(math.inf, 1 + 4), (-1, 1)])
async def test_each_order_has_its_own_lexer_unless_the_grammar_is_costly(
    texts, monkeypatch, limit_s, compilations
):
    start_matcher = Mock(wraps=compiling.start_matcher)
    monkeypatch.setattr(compiling, "start_matcher", start_matcher)
    monkeypatch.setattr(compiling, "_MOST_RECOMPILE_S", limit_s)
    pattern = f"[a-z]{{5}}{compilations}"
    assert all(re.fullmatch(pattern, reply) for reply in await texts({"regex": pattern}, 4))
    assert len(start_matcher.call_args_list) == compilations


async def test_a_resumed_reply_that_breaks_its_grammar_is_refused(bench):
    with pytest.raises(GrammarError, match="does not match"):
        await bench.run(guided({"regex": "z+"}, generated=[9]))


async def test_a_dead_end_fails_its_own_order_alone(bench):
    stuck, other = await bench.run(
        guided({"lark": 'start: /[yz]/ never\nnever: never "x"'}), guided({"regex": "z{5}"})
    )
    assert stuck.ending.reason == pb.Ending.REJECTED
    assert "no next token" in stuck.ending.detail
    assert (len(other.tokens), other.ending.reason) == (6, pb.Ending.STOP)


async def test_a_grammar_that_slows_every_step_is_ended_and_no_other(bench, monkeypatch):
    monkeypatch.setattr(masks, "_ALLOWANCE_S", 0.001)
    monkeypatch.setattr(masks, "_OVERRUN_LIMIT_S", 0.1)
    # So ambiguous that each token costs more than the last.
    ambiguous = guided({"lark": "start: e\ne: e e | /[a-z]/"}, min_tokens=900, max_tokens=900)
    slow, quick = await bench.run(ambiguous, guided({"regex": "[xz]{150}"}))
    assert "takes too long" in slow.ending.detail
    assert quick.ending.reason == pb.Ending.STOP


async def test_a_model_with_fewer_tokens_than_its_tokeniser(tmp_path):
    small = await Bench(
        save_byte_tokenizer(save_tiny_model(tmp_path, "llama", vocab_size=261))
    ).open()
    free, stuck = await small.run(
        guided({"regex": "[a-z]{30}"}, temperature=2), guided({"lark": "start: <[261]>"})
    )
    small.runner.close()
    assert re.fullmatch("[a-z]{30}", load_tokenizer(tmp_path).decode(free.tokens))
    assert "no token that the model has" in stuck.ending.detail


async def test_grammars_are_not_declared_for_a_tokeniser_without_bytes(tmp_path):
    words = await Bench(save_word_tokenizer(save_tiny_model(tmp_path, "llama"))).open()
    words.runner.close()
    assert pb.FEATURE_GRAMMAR not in words.info.features
    assert pb.FEATURE_LOGPROBS in words.info.features


async def test_one_process_tries_a_shared_grammar_and_ends_with_its_compiler(bench):
    others = set(psutil.Process().children())
    compiler = GrammarCompiler(ModelSource(str(bench.folder)))
    await asyncio.gather(*(compiler.guide(history_of(guided({"regex": "z"}))) for _ in range(8)))
    [child] = set(psutil.Process().children()) - others
    compiler.close()
    await eventually(lambda: not child.is_running())
