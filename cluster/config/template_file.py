"""Reads the chat template that the configuration puts in place of the model's own."""

from pathlib import Path

from cluster.config.file import MAX_FILE_BYTES, read_text
from protocol.errors import SetupError
from protocol.model import read_model_json


def is_template_text(value: str) -> bool:
    """The key `chat_template` holds either a file's path or the template itself."""
    return "{{" in value or "{%" in value


def read_chat_template(value: str | None) -> str | None:
    """The source of the template that the key `chat_template` gives."""
    if value is None or is_template_text(value):
        return value
    path = Path(value).expanduser()
    try:
        source: object = read_text(path, MAX_FILE_BYTES, "a chat template")
        if path.suffix == ".json":
            source = read_model_json(path).get("chat_template")
    except SetupError as error:
        raise SetupError(f"chat_template: {error}") from None
    if not isinstance(source, str) or not is_template_text(source):
        raise SetupError(f"chat_template: {path} does not hold a Jinja template")
    return source
