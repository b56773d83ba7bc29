import io
from pathlib import Path

import pytest

from protocol.errors import SetupError
from protocol.text_file import decode_text, open_text

PATH = Path("notes.txt")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_every_unicode_encoding_and_line_break_gives_the_same_text(encoding, mark):
    data = f"{mark}café\r\n你好\rb\r\r\nc\n".encode(encoding)
    assert decode_text(PATH, data) == "café\n你好\nb\nc\n"


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (b"a\r\nb\rcaf\xe9\n", "UTF-8"),
        (b"\xef\xbb\xbfa\nb\n\xe9\n", "UTF-8"),
        (b"a\nb\ncaf\xc3", "UTF-8"),
        ("a\nb\n\ud83dc".encode("utf-16", "surrogatepass"), "UTF-16"),
        ("a\nb\nc".encode("utf-16")[:-1], "UTF-16"),
    ],
)
def test_bytes_that_are_not_text_are_named_by_file_and_line(data, encoding):
    with pytest.raises(SetupError, match=f"notes.txt, line 3: this line is not {encoding}"):
        decode_text(PATH, data)


def test_a_large_file_is_streamed():
    data = io.BytesIO(("line\n" * 500_000).encode("utf-16"))
    text = open_text(data)
    assert text.readline() == "line\n"
    assert data.tell() < 1 << 20
