import gzip
import json

import pytest

from cluster.tools.traffic import trace_file
from cluster.tools.traffic.trace_file import read_trace
from protocol.errors import SetupError

ROWS = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 1000, "input_length": 600, "output_length": 7, "hash_ids": [0, 3]},
    {"timestamp": 3500, "input_length": 1030, "output_length": 0, "hash_ids": [0, 1, 4]},
]
LINES = [json.dumps(row) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"


def read(tmp_path, content):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


def test_equal_ids_become_equal_text_of_512_tokens(tmp_path):
    first, second, third = read(tmp_path, CLEAN)
    assert [each.at_s for each in (first, second, third)] == [0, 0, 2.5]
    assert [tokens for _, tokens in first.parts] == [512, 512, 76]
    assert first.parts[:2] == third.parts[:2]
    assert (first.parts[0], first.parts[1][0] != second.parts[1][0]) == (second.parts[0], True)
    assert third.output_tokens == 1


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "\n \n" + CLEAN.replace("\n", "\n\n").rstrip(),
        gzip.compress(CLEAN.encode("utf-8-sig")),
        CLEAN.replace("{", '{"user": "Zo\xeb", "more": {"a": [1]}, ').encode("latin-1"),
        "\n".join(reversed(LINES)),
        f"# recorded on Monday\n{CLEAN}",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2).encode("utf-8-sig"),
        CLEAN.replace("1100", '"1100"').replace("600", "600.0"),
    ],
)
def test_a_trace_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, CLEAN)


def test_the_size_of_an_id_is_inferred_and_a_row_without_ids_shares_nothing(tmp_path):
    row = {"timestamp": 0, "input_length": 130, "output_length": 1}
    rows = [row | {"hash_ids": ["a", "b", "c"]}, row, row]
    requests = read(tmp_path, "\n".join(map(json.dumps, rows)))
    assert sorted([tokens for _, tokens in each.parts] for each in requests) == [
        [64, 64, 2],
        [130],
        [130],
    ]
    assert len({each.parts for each in requests}) == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[0][:-5], "truncated"),
        (LINES[0].replace("input_length", "input"), "input_length"),
        (LINES[0].replace("1100", "-4"), "input_length"),
        (LINES[0].replace("1100", "1e12"), "input_length"),
        (LINES[0].replace("1000", '"noon"'), "timestamp"),
        (LINES[0].replace("1000", "1700000000000"), "milliseconds"),
        ("[1, 2]", "object"),
        ("x" * 5000, "characters long"),
    ],
)
def test_a_broken_row_is_named_by_its_line(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(trace_file, "MAX_LINE_CHARS", 1000)
    with pytest.raises(SetupError, match=f"line 5: .*{cause}"):
        read(tmp_path, f"{CLEAN}\n{line}\n{CLEAN}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "no request"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged"),
        (f"\n[\n{LINES[0]},\n{{}},\n]", "line 4: .*timestamp"),
        (f"\n[\n{LINES[0]},\n{LINES[1]}", "line 4: the file ends before its array"),
        (f"#\n[\n{LINES[0]},\n{{\n1}}]", "line 4: .*not valid JSON .* at line 5, column 1"),
    ],
)
def test_a_file_that_cannot_be_replayed_says_why(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, content)
