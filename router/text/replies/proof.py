"""Chooses a model's formats: those that read back exactly what its own chat template writes."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from router.text.chat_template import ChatTemplate
from router.text.dialects import (
    HERMES,
    THOUGHT_FORMATS,
    TOOL_FORMATS,
    ThoughtFormat,
    ToolFormat,
    family,
)
from router.text.replies.calls import Toolset
from router.text.replies.inference import (
    infer_thought_formats,
    infer_tool_formats,
    thought_formats_beside_calls,
    thought_formats_named_in,
)
from router.text.replies.patterns import first_word
from router.text.replies.response_template import ResponseTemplate
from router.text.replies.samples import (
    ANSWER,
    IDS,
    NAMES,
    REASONING,
    SCHEMA,
    SIMPLE_ARGUMENTS,
    Sample,
    Samples,
)
from router.text.replies.writing import Call, write_calls
from router.text.reply_parser import Part, ReplyShape, parse_whole

_TOOLS = Toolset(dict.fromkeys(NAMES, SCHEMA))
_TYPED = {"boat": {"draft": 1.5}, "chart": "3.10", "days": 2, "exact": True, "marks": ["Bull", 1]}
# The second is for templates that escape nothing, so that no parser could read back the first.
_ARGUMENTS = (
    _TYPED | {"note": 'Say "ahoy", {then}\n  wait <b>é'} | SIMPLE_ARGUMENTS,
    _TYPED | SIMPLE_ARGUMENTS,
)
_SIMPLE_CALLS = [(name, SIMPLE_ARGUMENTS) for name in NAMES]
# In an example of a call, such as `{"name": <function-name>, "arguments": <args-json-object>}`.
_PLACEHOLDER = re.compile(r"(?<=: )<[a-z]+(?:[-_ ][a-z]+)*>")


@dataclass(frozen=True, slots=True)
class ReplyFormats:
    # All are read, and the first is the one that a grammar makes the model write.
    tools: tuple[ToolFormat, ...]
    thought: ThoughtFormat | None
    # Whether the formats can stand in for a response template, as they must under a grammar.
    agree_with_template: bool = True


def choose_formats(
    chat_template: ChatTemplate,
    end_tokens: Collection[str] = (),
    *,
    tool_format: str = "auto",
    reasoning: str = "auto",
    response_template: ResponseTemplate | None = None,
) -> ReplyFormats:
    """A format that is named needs no proof."""
    proof = _Proof(chat_template, end_tokens)
    tools = proof.tool_formats(tool_format)
    if not chat_template.takes_tools:
        # The router describes the tools and asks for this format, but habit may prevail.
        tools = tuple(dict.fromkeys((HERMES, *tools)))
    thought = proof.thought
    if reasoning != "auto":
        thought = next((each for each in THOUGHT_FORMATS if each.name == reasoning), None)
    agree = response_template is None or proof.agrees_with(response_template, tools)
    return ReplyFormats(tools, thought, agree)


class _Proof:
    def __init__(self, template: ChatTemplate, end_tokens: Collection[str]) -> None:
        self._template = template
        self._samples = samples = Samples(template, end_tokens)
        self._thoughts = list(samples.of_thought())
        self.thought = self._thought_format()
        self._one_call = samples.of_calls(_SIMPLE_CALLS[:1])
        self._two_calls = samples.of_calls(_SIMPLE_CALLS) if self._one_call else []

    def tool_formats(self, name: str) -> tuple[ToolFormat, ...]:
        known = TOOL_FORMATS if name == "auto" else family(name)
        if self._one_call:
            # Reading is tolerant, so several may pass. The best also writes as the template does.
            ranked = sorted(known, key=lambda form: not self._writes_alike(form))
            best = self._first_proven(chain(ranked, self._inferred() if name == "auto" else ()))
        else:
            best = self._asked_for(known) if self._template.takes_tools else None
        if best is None:
            return () if name == "auto" else known
        others = (each for each in family(best.name) if each != best)
        has_one_call = self._one_call and not self._two_calls
        return (replace(best, parallel=False) if has_one_call else best, *others)

    def agrees_with(self, template: ResponseTemplate, tools: tuple[ToolFormat, ...]) -> bool:
        """Whether the formats read the samples as the response template does."""
        if not (tools and self._one_call):
            return False
        shape = ReplyShape(tools=_TOOLS, template=template)
        replies = (parse_whole(shape, sample.reply) for sample in self._one_call)
        if not any(_has_exactly(parts, _SIMPLE_CALLS[:1]) for parts in replies):
            return False
        if self.thought is None:
            return not template.has("reasoning")
        # Its start anchor may take in the opener.
        thoughts = (
            f"{each}\n{REASONING}{self.thought.closer}" for each in (self.thought.opener, "")
        )
        expected = [Part("reasoning", REASONING)]
        return not template.has("reasoning") or any(
            parse_whole(shape, each) == expected for each in thoughts
        )

    def _first_proven(self, candidates: Iterable[ToolFormat]) -> ToolFormat | None:
        passed = [
            form
            for form in candidates
            if self._reads(form, self._one_call, _SIMPLE_CALLS[:1])
            and (not self._two_calls or self._reads(form, self._two_calls, _SIMPLE_CALLS))
        ]
        for arguments in _ARGUMENTS if passed else ():
            samples = self._samples.of_calls(calls := [(NAMES[0], arguments)])
            if best := next((form for form in passed if self._reads(form, samples, calls)), None):
                return best
        return None

    def _reads(self, form: ToolFormat, samples: list[Sample], calls: Sequence[Call]) -> bool:
        shapes = ((self._shape(each, (form,)), each.reply) for each in samples)
        return any(_has_exactly(parse_whole(shape, reply), calls) for shape, reply in shapes)

    def _shape(self, sample: Sample, forms: tuple[ToolFormat, ...]) -> ReplyShape:
        is_open = self.thought and sample.header.rstrip().endswith(self.thought.opener)
        return ReplyShape(self.thought, bool(is_open), forms, _TOOLS)

    def _writes_alike(self, form: ToolFormat) -> bool:
        texts = [write_calls(form, _SIMPLE_CALLS[:1], ids) for ids in (IDS, ())]
        return any(text in sample.reply for text in texts for sample in self._one_call)

    def _inferred(self) -> Iterable[ToolFormat]:
        def answer(sample: Sample) -> str:
            parts = parse_whole(self._shape(sample, ()), sample.reply)
            return "".join(part.text for part in parts if part.kind == "content")

        for at, sample in enumerate(self._one_call):
            second = "".join(map(answer, self._two_calls[at : at + 1]))
            yield from infer_tool_formats(answer(sample), second)

    def _asked_for(self, known: Sequence[ToolFormat]) -> ToolFormat | None:
        """For a template that writes no calls: the format that reads the example in its prompt."""
        prompt = _PLACEHOLDER.sub('"example"', self._samples.prompt)
        for form in known:
            if form.instruction and form.instruction in prompt:
                return form
            if first_word(form.opener or form.head) in prompt:
                parts = parse_whole(ReplyShape(tool_formats=(form,)), prompt)
                if any(part.kind == "call" for part in parts):
                    return form
        return None

    def _thought_format(self) -> ThoughtFormat | None:
        source = self._template.source
        # A template may mention the tags, or remove earlier thoughts, and yet never write one.
        mentioned = [
            form
            for form in THOUGHT_FORMATS
            if (form.opener in source or (form.closer in source and not form.next_message))
            and (not form.answer_closer or form.answer_closer in source)
        ]
        samples = self._samples
        for form in chain(mentioned, THOUGHT_FORMATS[1:], infer_thought_formats(samples)):
            if any(self._reads_thought(form, sample) for sample in self._thoughts):
                return form
        named = thought_formats_named_in(source)
        shown = (form for form in named if samples.reacts_to(form.opener, form.closer))
        return next(chain(mentioned, shown, thought_formats_beside_calls(samples)), None)

    def _reads_thought(self, form: ThoughtFormat, sample: Sample) -> bool:
        prompts = (sample.header, sample.generation_prompt)
        is_open = any(each.rstrip().endswith(form.opener) for each in prompts)
        parts = parse_whole(ReplyShape(form, is_open), sample.reply)
        if [part.kind for part in parts] != ["reasoning", "content"]:
            return False
        return parts[0].text == REASONING and parts[1].text.startswith(ANSWER)


def _has_exactly(parts: list[Part], calls: Sequence[Call]) -> bool:
    parts = [part for part in parts if part.text.strip()]
    if [part.kind for part in parts] != ["call", "arguments"] * len(calls):
        return False
    # As JSON, so that 1 is not taken for true.
    read = [[a.text, json.loads(b.text)] for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return json.dumps(read, sort_keys=True) == json.dumps(calls, sort_keys=True)
