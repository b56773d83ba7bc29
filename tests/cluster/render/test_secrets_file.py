import pytest

from cluster.render.secrets_file import read_secrets


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("sk-1  # team A", "sk-1"),
        ('"sk-1" # the "old" key', "sk-1"),
        (" # to be filled in", ""),
        ("sk#1", "sk#1"),
        ("#1", "#1"),
        ("pass word #1", "pass word #1"),
        ("'sk #1'", "sk #1"),
        ('"a"b"', 'a"b'),
    ],
)
def test_a_comment_after_a_value_is_not_part_of_it(tmp_path, written, value):
    (path := tmp_path / "secrets.env").write_text(f"KEY={written}\n")
    assert read_secrets(path) == {"KEY": value}
