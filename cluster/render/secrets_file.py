"""Reads the operator's file of NAME=value lines. Run on a node, it prints them as exports."""

import codecs
import shlex
import sys
from pathlib import Path

from cluster.render.settings import VARIABLE
from protocol.errors import SetupError


def read_secrets(path: Path) -> dict[str, str]:
    """No error shows a value, and no shell ever expands one."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not UTF-8 text") from None
    secrets = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
        if not equals or not VARIABLE.fullmatch(name):
            raise SetupError(f"{path}, line {number}: NAME=value is expected")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        secrets[name] = value[1:-1] if is_quoted else value
    return secrets


if __name__ == "__main__":
    for variable, secret in read_secrets(Path(sys.argv[1])).items():
        print(f"export {variable}={shlex.quote(secret)}")
