"""Prompt files as people save them, and broken ones."""

import gzip
import json

import pytest

from cluster.tools.verify import prompt_file
from cluster.tools.verify.prompt_file import read_prompts
from protocol.errors import SetupError

CHAT = [{"role": "user", "content": "héllo"}]
ROWS = [{"prompt": "café\nau lait"}, {"messages": CHAT}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TEXT = '{"a": 1} is JSON\n# café\u2028noir\n'
SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "joined": lambda text: b"".join(each.encode("utf-8-sig") + b"\n" for each in text.split("\n")),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n")).encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.fixture
def read(tmp_path):
    def run(name, content):
        (path := tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        return [each.messages or each.text for each in read_prompts(path)]

    return run


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_loads_however_it_was_saved(read, save):
    assert read("p.txt", save(TEXT)) == ['{"a": 1} is JSON', "# café\u2028noir"]
    for name in ("p.jsonl", "p.txt", "p"):
        assert read(name, save(JSONL)) == ["café\nau lait", CHAT]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=2),
        "# a comment\n" + ",\n".join(json.dumps(row, indent=2) for row in ROWS),
        "\n".join(json.dumps({"id": 1, "text": 5, "tools": None} | row) for row in ROWS),
        "\n".join(json.dumps({"custom_id": "a", "body": row}) for row in ROWS),
        json.dumps({"text": "café\nau lait"}) + json.dumps(ROWS[1]),
        json.dumps(["café\nau lait", ROWS[1]]),
    ],
)
def test_rows_load_in_each_common_shape(read, content):
    assert read("p.json", content) == ["café\nau lait", CHAT]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a', "not valid JSON"),
        (b"plain words", "not valid JSON"),
        (b'{"question": "a"}', 'needs a "prompt" or "messages"'),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": 7}', "Expected `str"),
        (b"7", "Expected `object`"),
        (b'{"messages": [{"content": "a"}]}', r"`role` - at `\$.messages\[0\]"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "only text"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "\0"}', "binary"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_row_is_named_by_its_line(read, row, cause):
    with pytest.raises(SetupError, match=f"p.jsonl, line 3: .*{cause}"):
        read("p.jsonl", b'{"prompt": "a"}\r\n\r\n%b\r\n{"prompt": "b"}\r\n' % row)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "holds no prompt"),
        (b'[\n"a",\n"b"\n', "line 3: the file ends before its array"),
        (gzip.compress(JSONL.encode())[:-9], "damaged gzip"),
        (b'"a"\n' * 4, "over 3 prompts"),
        (gzip.compress(b" " * (2 << 20)), "over 1 MiB"),
    ],
    ids=["empty", "cut array", "cut gzip", "many", "large"],
)
def test_a_file_that_is_no_use_is_refused(read, monkeypatch, content, cause):
    monkeypatch.setattr(prompt_file, "MAX_PROMPTS", 3)
    monkeypatch.setattr(prompt_file, "MAX_FILE_BYTES", 1 << 20)
    with pytest.raises(SetupError, match=cause):
        read("p.jsonl", content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"cannot read .*none\.txt: No such file"):
        read_prompts(tmp_path / "none.txt")
