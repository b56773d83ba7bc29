"""Describes the format of a family that Baton does not know, from samples of its replies.

These are only candidates. Like any other format, one is used only if it reads other samples back.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from router.text.dialects import JSON, PYTHON, Literals, Tags, ThoughtFormat, ToolFormat
from router.text.replies.patterns import TAG
from router.text.replies.samples import (
    ANSWER,
    IDS,
    NAMES,
    REASONING,
    SIMPLE_ARGUMENTS,
    Samples,
    shared_start,
)

NAME = "inferred"
_BOUNDARY = re.compile(r"(?=[<\[\]{])|(?<=[>\]}\n])(?!\n)|(?<=[>}])|\A|\Z")
_ID = re.compile(rf"{'|'.join(IDS)}|(?<![\w.])\d(?![\w.])")
_KEYS, _VALUES = list(SIMPLE_ARGUMENTS), list(SIMPLE_ARGUMENTS.values())
_PAIRS = r"\s*,\s*".join(
    rf"""["']?{k}["']?\s*[:=]\s*["']{v}["']""" for k, v in zip(_KEYS, _VALUES, strict=True)
)
_LITERALS = re.compile(rf"([{{(])\s*{_PAIRS}\s*[}})]")
_TAGGED = re.compile(rf"{_KEYS[0]}(.+?){_VALUES[0]}(.+?){_KEYS[1]}\1{_VALUES[1]}", re.DOTALL)
_THOUGHT_WORD = "(?i:think|thought|reason)"
_THOUGHT_CLOSER = re.compile(rf"[<\[◁]\|?/[\w:]{{0,16}}{_THOUGHT_WORD}[\w:]{{0,16}}\|?[>\]▷]")
# A real format has far less text around a name or a value.
_MAX_SPELLING_CHARS = 200


def infer_tool_formats(one_call: str, two_calls: str) -> Iterator[ToolFormat]:
    """Both replies have SIMPLE_ARGUMENTS. The second is empty if the template cannot write it."""
    one_call, two_calls = (_ID.sub("$id", each.strip()) for each in (one_call, two_calls))
    before, _, rest = one_call.partition(NAMES[0])
    # From the end of the first call's arguments to the second call's name.
    up_to_second = two_calls.partition(NAMES[1])[0]
    for after_name, syntax, after in _argument_syntaxes(rest):
        if max(map(len, (before, after_name, after))) > _MAX_SPELLING_CHARS:
            continue
        between = up_to_second[len(one_call) - len(after) :]
        openings = sorted(_splits(before), key=lambda split: (split[1][:1] != "{", not split[0]))
        for (opener, head), (tail, closer) in product(openings, reversed(_splits(after))):
            form = ToolFormat(NAME, opener, f"{head}$name{after_name}", syntax, tail, closer)
            if opener.rstrip().endswith("[") and closer.lstrip().startswith("]"):
                opener, closer = opener.rstrip()[:-1], closer.lstrip()[1:]
                form = replace(form, opener=opener, closer=closer, listed=True)
            form = replace(form, bare=not opener.strip() and not head.startswith("<"))
            if not two_calls:
                yield replace(form, parallel=False)
            elif (separator := _inside(between, after, before)) is not None:
                yield replace(form, separator=separator, wraps_each=True)
            elif (separator := _inside(between, tail, head)) is not None:
                yield replace(form, separator=separator)


def _argument_syntaxes(text: str) -> Iterator[tuple[str, Tags | Literals, str]]:
    """The text before the arguments, their syntax, and the text after them."""
    if found := _LITERALS.search(text):
        yield text[: found.start()], JSON if found[1] == "{" else PYTHON, text[found.end() :]
    elif found := _TAGGED.search(text):
        before, after = text[: found.start()], text[found.end() :]
        for after_value, before_key in _splits(found[2]):
            is_tagged = after_value.strip() and before_key.strip()
            if is_tagged and before.endswith(before_key) and after.startswith(after_value):
                before_value = f"{before_key}$key{found[1]}".replace('"true"', '"$is_string"')
                tags = Tags(before_value, after_value)
                yield before.removesuffix(before_key), tags, after.removeprefix(after_value)


def _splits(text: str) -> list[tuple[str, str]]:
    return [(text[: each.start()], text[each.start() :]) for each in _BOUNDARY.finditer(text)]


def _inside(text: str, start: str, end: str) -> str | None:
    fits = text.startswith(start) and text.endswith(end) and len(text) >= len(start + end)
    return text[len(start) : len(text) - len(end)] if fits else None


def infer_thought_formats(samples: Samples) -> Iterator[ThoughtFormat]:
    """From a template that writes thoughts."""
    with_call = samples.of_calls([(NAMES[0], SIMPLE_ARGUMENTS)], with_thought=True)
    before_call = with_call[0].reply.partition(REASONING)[2] if with_call else ""
    for sample in samples.of_thought():
        opener, _, rest = sample.reply.partition(REASONING)
        between, _, after = rest.partition(ANSWER)
        if not opener.strip():
            # The prompt has opened the thought.
            line = sample.generation_prompt.strip().rpartition("\n")[2]
            opener = "".join(TAG.findall(line)[-1:]) if line[-1:] in ">]" else line
        closer = between.rstrip().removesuffix(samples.answer_opener).strip() or between.strip()
        if before_call:
            closer = shared_start(before_call.strip(), closer).strip()
        if opener.strip() and closer and len(opener + between) <= _MAX_SPELLING_CHARS:
            answer_opener = between.strip().removeprefix(closer).strip()
            # The last tag after an answer ends the turn, and any before it close the answer.
            ends = samples.ending_tags[-1:] if answer_opener else []
            framing = tuple(filter(None, (after.partition(end)[0].strip() for end in ends)))
            yield ThoughtFormat(NAME, opener.strip(), closer, answer_opener, framing=framing)


def thought_formats_beside_calls(samples: Samples) -> Iterator[ThoughtFormat]:
    """For a template that writes a thought only before a call, between tags that are named so."""
    for sample in samples.of_calls([(NAMES[0], SIMPLE_ARGUMENTS)], with_thought=True):
        before, _, after = (sample.header + sample.reply).partition(REASONING)
        tags = [*TAG.findall(before)[-1:], *TAG.findall(after)[:1]]
        if len(tags) == 2 and all(re.search(_THOUGHT_WORD, tag) for tag in tags):
            yield ThoughtFormat(NAME, tags[0], tags[1])


def thought_formats_named_in(source: str) -> Iterator[ThoughtFormat]:
    """For a template that writes no thoughts: its tags whose names suggest one."""
    for closer in dict.fromkeys(_THOUGHT_CLOSER.findall(source)):
        yield ThoughtFormat(NAME, closer.replace("/", "", 1), closer)
