import gzip
import json
import tracemalloc

import pytest

from cluster.tools.batch.input_file import read_rows
from protocol.errors import SetupError
from tests.cluster.tools.batch.files import row, write_rows

ROWS = [row("a", "café \u2028 水"), row("b"), row("c")]
LINES = [json.dumps(each, ensure_ascii=False) for each in ROWS]
CLEAN = "".join(f"{line}\n" for line in LINES)
SAVED_AS = {
    "no last line break": CLEAN.rstrip("\n").encode(),
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "comments and blank lines": ("# mine\n\n" + CLEAN.replace("\n", "\n  \n")).encode(),
    "pretty-printed rows": "\n".join(json.dumps(each, indent=2) for each in ROWS).encode(),
    "an array": json.dumps(ROWS).encode(),
    "a pretty-printed array": json.dumps(ROWS, indent="\t").encode(),
    "an array with a row on each line": ("[" + ",\n".join(LINES) + "]").encode(),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_file_loads_the_same_however_it_was_saved(tmp_path, how):
    (saved := tmp_path / "saved").write_bytes(SAVED_AS[how])
    expected = [each.id for each in read_rows(write_rows(tmp_path / "clean", ROWS), None)]
    assert [each.id for each in read_rows(saved, None)] == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[1][:-9].encode(), "not valid JSON"),
        (b"{", "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"42", "not a JSON object"),
        (json.dumps(row(None)).encode(), "custom_id"),
        (json.dumps(row("b") | {"method": "GET"}).encode(), "method"),
        (json.dumps(row("b") | {"url": "/v1/embeddings"}).encode(), "url must be"),
        (json.dumps(row("b") | {"body": "hi"}).encode(), "body"),
        (json.dumps(row("b", "café"), ensure_ascii=False).encode("latin-1"), "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_broken_row_has_its_line_and_cause_and_spares_its_neighbours(tmp_path, line, cause):
    (path := tmp_path / "in").write_bytes(b"\n".join([LINES[0].encode(), line, LINES[2].encode()]))
    first, broken, last = read_rows(path, None)
    assert (first.problem, last.problem, last.line) == (None, None, 3)
    assert (broken.line, cause in broken.problem) == (2, True)


def test_an_endless_line_is_skipped_in_bounded_memory(tmp_path):
    huge = gzip.compress(b"x" * (1 << 20)) * 128
    (path := tmp_path / "in.gz").write_bytes(huge + gzip.compress(f"\n{CLEAN}".encode()))
    tracemalloc.start()
    try:
        broken, *rest = read_rows(path, None)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ("more than" in broken.problem, [each.line for each in rest]) == (True, [2, 3, 4])
    assert peak_bytes < 64 << 20


def test_a_damaged_gzip_file_is_refused(tmp_path):
    (path := tmp_path / "in.gz").write_bytes(SAVED_AS["gzip"][:-20])
    with pytest.raises(SetupError, match="damaged gzip"):
        list(read_rows(path, None))
