"""The spellings in a format's description, as patterns to read and as text to write.

A spelling may have these fields:

    $name        the function's name
    $key         a parameter's name
    $id          an id that the model gives to a call, which Baton ignores
    $is_string   "true" or "false", for a format that says which values are strings
    $type        a JSON type, for a format that says which type each value has
    $(text)      a short stretch that is skipped when read, and is `text` when written
"""

import re
from functools import cache

import regex

FIELD = re.compile(r"(\$(?:name|key|id|is_string|type|\([^)]*\)))")
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_ ]+\]")
# Every repetition has a bound, so that trying a pattern takes constant time.
GAP = r"\s{0,64}+"
_FIELD_PATTERNS = {
    "$name": r'(?P<name>[^\s<>"][^\n<>"]{0,255}?)',
    "$key": r'(?P<key>[^\s<>"/][^\n<>"]{0,255}?)',
    "$id": r"[\w-]{0,64}+",
    "$type": r"(?P<type>[\w-]{1,16}+)",
    "$is_string": r"(?P<is_string>true|false)",
}
_SKIPPED = r"(?:[ <][^\n{]{0,64}?)??"


@cache
def pattern(spelling: str, followed_by: tuple[str, ...] = ()) -> regex.Pattern[str]:
    """With `followed_by`, it also needs one of those spellings next, in the group `next`."""
    source = _source(spelling)
    if followed_by:
        source += f"{GAP}(?P<next>{'|'.join(_source(each) for each in followed_by if each)})"
    return regex.compile(source)


def _source(spelling: str) -> str:
    pieces = FIELD.split(spelling.strip())
    return "".join(
        _FIELD_PATTERNS.get(piece, _SKIPPED)
        if at % 2
        else GAP.join(map(regex.escape, re.split(r"\s+", piece)))
        for at, piece in enumerate(pieces)
    )


def first_word(spelling: str) -> str:
    """What every text that fits the spelling begins with. Empty if it begins with a field."""
    return next(iter(FIELD.split(spelling)[0].split()), "")


@cache
def words(spelling: str) -> tuple[str, ...]:
    """The tags and fences of which a model may write only some, or else the whole spelling."""
    pieces = re.findall(rf"{TAG.pattern}|[`}}]+", spelling)
    return tuple(pieces) if "".join(pieces) == "".join(spelling.split()) else (spelling,)


def filled(spelling: str, **values: str) -> str:
    """The spelling as text. A field that is given no value stays a field."""
    return FIELD.sub(
        lambda field: field[0][2:-1] if field[0][1] == "(" else values.get(field[0][1:], field[0]),
        spelling,
    )
