"""Reads the operator's file of NAME=value lines. Run on a node, it prints them as exports."""

import re
import shlex
import sys
from pathlib import Path

from cluster.render.settings import VARIABLE
from protocol.errors import SetupError
from protocol.text_file import decode_text, line_error

# A password may hold a #, so only one with white space on both sides starts a comment.
_QUOTED = re.compile(r"""\s*(['"])(.*?)\1(?:\s+#.*)?""")
_COMMENT = re.compile(r"\s#\s")


def read_secrets(path: Path) -> dict[str, str]:
    """Values are taken literally, without shell expansion, and never appear in an error."""
    try:
        text = decode_text(path, path.read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    secrets = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        name, equals, value = line.removeprefix("export ").partition("=")
        name = name.strip()
        if not equals or not VARIABLE.fullmatch(name):
            raise line_error(
                path, number, "NAME=value is expected, or a comment that starts with #"
            )
        quoted = _QUOTED.fullmatch(value)
        secrets[name] = quoted[2] if quoted else _COMMENT.split(value)[0].strip()
    return secrets


if __name__ == "__main__":
    for variable, secret in read_secrets(Path(sys.argv[1])).items():
        print(f"export {variable}={shlex.quote(secret)}")
