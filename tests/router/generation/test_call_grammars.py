"""The grammars of calls, run by llguidance as a worker would run them."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from router.generation.call_grammars import CallGrammar
from router.generation.grammars import Constraint
from router.generation.tools import Function, ToolUse
from router.text.dialects import TOOL_FORMATS
from router.text.replies.calls import Toolset
from router.text.replies.patterns import TAG
from router.text.replies.writing import write_calls
from tests.support.replies import SHAPES, fragments, read, shape_of
from worker.engines.builtin.grammar.translation import translate

TRIP = {
    "type": "object",
    "properties": {
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "port": {"$ref": "#/$defs/Port"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Port"}, "maxItems": 2},
    },
    "required": ["port", "days"],
    "$defs": {"Port": {"enum": ["Cork", "3.10"]}},
}
CODE = {"properties": {"code": {"type": "string", "pattern": "^[a-c]{2}$"}}, "required": ["code"]}
FUNCTIONS = [Function("trip", TRIP, True), Function("code", CODE, True), Function("any", TRIP)]
SCHEMAS = {each.name: each.parameters for each in FUNCTIONS}
GOOD = {"note": "a < b", "port": "Cork", "days": 2}
KINDS = ["spelled", "added", "special"]


@cache
def vocabulary(name, kind):
    """Bytes, and perhaps a token for each of the family's tags."""
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    text = " ".join(fragments(SHAPES[name]))
    dsml = "|DSML|".replace("|", "\N{FULLWIDTH VERTICAL LINE}")
    # These families' tags are text around one token.
    tags = [each for each in (dsml, "]<]minimax[>[") if each in text]
    tags = tags or sorted({tag for tag in TAG.findall(text) if "=" not in tag})
    tags = [] if kind == "spelled" else tags
    tokenizer.add_tokens([AddedToken(tag, special=kind == "special") for tag in tags])
    marker_tokens = {tag: tokenizer.token_to_id(tag) for tag in tags}
    return tokenizer, LLTokenizer(tokenizer.to_str(), eos_token=0), marker_tokens


class Model:
    def __init__(self, form, kind, *, required, functions=FUNCTIONS):
        self.shape = shape_of(form.name, tools=Toolset(SCHEMAS))
        self.tokenizer, compiled, marker_tokens = vocabulary(form.name, kind)
        use = ToolUse([], functions, required, False, frozenset())
        calls = CallGrammar(use, self.shape.thought, marker_tokens, starts_in_thought=False)
        grammar = calls.forced(form) if required else calls.when_called(self.shape.tool_formats)
        self.matcher = LLMatcher(compiled, translate("lark", grammar.lark), log_level=0)
        assert not self.matcher.get_error()

    def may_write(self, text):
        matcher = self.matcher.deep_copy()
        tokens = self.tokenizer.encode(text).ids
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def goes_on(self, text, rng):
        """A reply that begins with the text, or None if it grew too long."""
        matcher, tokens = self.matcher.deep_copy(), self.tokenizer.encode(text).ids
        assert matcher.consume_tokens(tokens), text
        while len(tokens) < 400:
            bits = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            allowed = np.flatnonzero(bits).tolist()
            assert allowed, self.tokenizer.decode(tokens, False)
            if 0 in allowed:
                return self.tokenizer.decode(tokens, False)
            tokens.append(rng.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        return None


def cases():
    for at, form in enumerate(TOOL_FORMATS):
        for kind in KINDS:
            marks = () if kind == KINDS[at % 3] else pytest.mark.slow
            yield pytest.param(form, kind, id=f"{form.name}-{at}-{kind}", marks=marks)


def with_thought(model, text):
    thought = model.shape.thought
    return f"{thought.opener}Hm.{thought.closer}{thought.next_message}{text}"


@pytest.mark.parametrize(("form", "kind"), list(cases()))
def test_a_forced_call_is_in_the_native_format_and_fits_its_schema(form, kind):
    model, rng = Model(form, kind, required=True), random.Random(0)
    good = write_calls(form, [("trip", GOOD)] * (1 + form.parallel))
    assert model.may_write(good)
    assert model.may_write(with_thought(model, good))
    assert not model.may_write("Hello.")
    assert not model.may_write(write_calls(form, [("any", GOOD | {"days": 20})]))
    replies = [model.goes_on(with_thought(model, ""), rng) for _ in range(6)]
    calls = [call for reply in filter(None, replies) for call in read(model.shape, reply)[1:]]
    assert calls
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize(("form", "kind"), list(cases()))
def test_under_auto_only_a_call_of_a_strict_tool_is_held(form, kind):
    model, bad = Model(form, kind, required=False), GOOD | {"days": 20}
    lead = "" if form.bare and not form.opener else "Let me see. "
    if form.name == "harmony" and lead:
        lead = "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant"
    for text in ("Hello.", '{"a": [1]} < 2', "[a link](b)", with_thought(model, "Hello.")):
        assert model.may_write(text), text
    for name, arguments, is_allowed in (
        ("trip", GOOD, True),
        ("any", bad, True),
        ("trip", bad, False),
        ("trip", {"days": 2}, False),
    ):
        call = write_calls(form, [(name, arguments)])
        for text in (lead + call, with_thought(model, call)):
            assert model.may_write(text) == is_allowed, text


@pytest.mark.parametrize("pattern", ["^(?!0)[0-9]{4}$", r"(?<=a)b", r"\bword\b", r"(a)\1"])
def test_a_pattern_that_no_grammar_can_enforce_is_skipped_unless_strict(pattern):
    code, word = {"type": "string", "pattern": pattern}, {"type": "string", "pattern": r"^a\\b$"}
    schema = {"properties": {"enum": code, "pattern": word}, "required": ["enum"]}
    compiled = vocabulary("hermes", "spelled")[1]
    for is_strict in (True, False):
        text = Constraint("", schema, is_strict).grammar().json_schema
        assert (
            LLMatcher(compiled, translate("json_schema", text), log_level=0).is_error() == is_strict
        )
    assert json.loads(text)["properties"] == {"enum": {"type": "string"}, "pattern": word}
    model = Model(TOOL_FORMATS[0], "spelled", required=True, functions=[Function("any", schema)])
    assert model.may_write(write_calls(TOOL_FORMATS[0], [("any", {"enum": "0"})]))
