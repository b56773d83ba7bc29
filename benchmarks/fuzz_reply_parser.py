"""Fuzzes the reply parser with atheris, which is guided by coverage and needs installing.

    python -m benchmarks.fuzz_reply_parser -max_total_time=600

It fails on an exception, on a reply that streams differently than it parses whole, on arguments
that are not valid JSON, and on lost text. The options are libFuzzer's.
"""

import sys
from dataclasses import replace

import atheris

with atheris.instrument_imports(include=["router"]):
    from router.text.replies.response_template import ResponseTemplate
    from router.text.replies.writing import write_calls
    from router.text.reply_parser import ReplyShape
    from tests.support.replies import SHAPES, TOOLS, check_any_text, fragments
    from tests.support.response_templates import DESCRIBED

_CALLS = [("f", {"text": "a", "note": None, "list": [1, "b"], "box": {"days": 2}}), ("g", {})]


def _targets() -> list[tuple[ReplyShape, list[str]]]:
    """Each shape, and the pieces of text that the bytes from 128 up stand for."""
    targets = []
    for shape in SHAPES.values():
        calls = [write_calls(form, [call]) for form in shape.tool_formats for call in _CALLS]
        targets.append((shape, calls + fragments(shape)))
    for description, call in DESCRIBED.values():
        pieces = [call, *call.partition(">"), "<plan>", "</plan>", "</use>", "<|im_end|>", "«", "»"]
        targets.append((ReplyShape(tools=TOOLS, template=ResponseTemplate(description)), pieces))
    return targets


_TARGETS = _targets()


def check(data: bytes) -> None:
    if len(data) < 3:
        return
    shape, pieces = _TARGETS[data[0] % len(_TARGETS)]
    flags, chunk_chars = data[1], 1 + data[2] % 16
    shape = replace(shape, one_call=bool(flags & 1), starts_in_thought=bool(flags & 2))
    if flags & 4:
        shape = replace(shape, thought=None, starts_in_thought=False)
    text = "".join(chr(byte) if byte < 128 else pieces[byte % len(pieces)] for byte in data[3:])
    chunks = [text[at : at + chunk_chars] for at in range(0, len(text), chunk_chars)]
    check_any_text(shape, chunks, cut=bool(flags & 8))


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_len=96", "-timeout=20", *sys.argv[1:]], check)
    atheris.Fuzz()
