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
    Sample,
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


def infer_thought_format(sample: Sample, with_call: str, ends: list[str]) -> ThoughtFormat | None:
    """`with_call` is a thought and a call, or empty. `ends` are the tags after an answer."""
    opener, _, rest = sample.reply.partition(REASONING)
    between, _, after = rest.partition(ANSWER)
    if not opener.strip():
        # The prompt has opened the thought.
        last_line = sample.generation_prompt.strip().rpartition("\n")[2]
        opener = "".join(TAG.findall(last_line)[-1:]) if last_line[-1:] in ">]" else last_line
    closer = between
    if REASONING in with_call:
        closer = shared_start(with_call.partition(REASONING)[2], between)
    if not (opener.strip() and closer.strip()) or len(opener + between) > _MAX_SPELLING_CHARS:
        return None
    answer_opener = between.removeprefix(closer).strip()
    answer_closer = after.partition(ends[-1])[0].strip() if answer_opener and ends else ""
    return ThoughtFormat(NAME, opener.strip(), closer.strip(), answer_opener, answer_closer)
