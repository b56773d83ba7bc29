"""Checks on a folder of chat templates that the router reads back what each of them writes.

    python -m benchmarks.template_formats FOLDER

Each `.jinja` file writes calls other than those from which its format was chosen, and a thought.
The router parses them whole and a character at a time. The script exits with 1 if a call is
misread, if reasoning leaks into the content, or if fewer than 90% of the calls are read back.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from benchmarks.template_messages import load_template
from protocol.errors import SetupError
from router.text.chat_template import ChatTemplate
from router.text.replies.calls import Toolset
from router.text.replies.proof import ReplyFormats, choose_formats
from router.text.replies.samples import ANSWER, REASONING, SIMPLE_ARGUMENTS, Sample, Samples
from router.text.reply_parser import ReplyShape
from tests.support.replies import read

_END_TOKENS = ["</s>"]
_ARGUMENTS = {
    "body": 'def f(x):\n    return {"a": [x]} if x < 2 else None  # 海',
    "count": -30,
    "filters": [{"field": "depth", "above": 0.25}],
    "force": False,
    "id": "007",
    "owner": "true",
} | SIMPLE_ARGUMENTS
_SCHEMA = {"properties": {key: {"type": "string"} for key in ("body", "id", "owner")}}
_CALLS = [("files.write-all", _ARGUMENTS), ("ping_2", SIMPLE_ARGUMENTS)]
_TOOLS = Toolset({name: _SCHEMA for name, _ in _CALLS})


def read_sample(formats: ReplyFormats, sample: Sample, *, has_thought: bool) -> list[tuple]:
    prompts = (sample.header, sample.generation_prompt if has_thought else "")
    is_open = any(formats.thought and p.rstrip().endswith(formats.thought.opener) for p in prompts)
    message = read(ReplyShape(formats.thought, is_open, formats.tools, _TOOLS), sample.reply)
    return [each for each in message if not (each[0] == "content" and each[1].isspace())]


def check_calls(samples: Samples, formats: ReplyFormats) -> str:
    if not samples.of_calls(_CALLS[:1]):
        return "writes no calls"
    if not formats.tools:
        return "refused"
    for calls in (_CALLS[:1], _CALLS):
        for with_thought in (False, True):
            written = samples.of_calls(calls, with_thought=with_thought)
            has_thought = any(REASONING in each.reply for each in written)
            expected = [("reasoning", REASONING)] * has_thought + calls
            messages = [read_sample(formats, each, has_thought=has_thought) for each in written]
            if written and expected not in messages:
                return "MISREAD"
    return "read back"


def check_thought(samples: Samples, formats: ReplyFormats) -> str:
    messages = [read_sample(formats, each, has_thought=True) for each in samples.of_thought()]
    if not messages:
        return "writes no thought"
    is_read = any(
        each[0] == ("reasoning", REASONING) and each[-1][1].startswith(ANSWER) for each in messages
    )
    return "thought read back" if is_read else "LEAKS"


def check(template: ChatTemplate) -> tuple[list[str], str]:
    formats, samples = choose_formats(template, _END_TOKENS), Samples(template, _END_TOKENS)
    names = [*dict.fromkeys(each.name for each in formats.tools)]
    chosen = (
        f"tools: {'+'.join(names) or None}, reasoning: {getattr(formats.thought, 'name', None)}"
    )
    return [check_calls(samples, formats), check_thought(samples, formats)], chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.rglob("*.jinja"))
    total = Counter[str]()
    for file in files:
        try:
            outcomes, chosen = check(load_template(file))
        except SetupError as error:
            outcomes, chosen = ["broken"], str(error)
        total.update(outcomes)
        print(f"{file.name}: {', '.join(outcomes)} ({chosen})", flush=True)
    print(f"{len(files)} templates: {dict(total)}")
    is_enough = total["read back"] >= 9 * total["refused"]
    sys.exit(not (files and is_enough) or total["MISREAD"] + total["LEAKS"] > 0)


if __name__ == "__main__":
    main()
