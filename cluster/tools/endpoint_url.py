"""An endpoint's address, as people type it."""

import re
from urllib.parse import urlsplit

from protocol.errors import SetupError


def base_url(text: str) -> str:
    """Takes a server's address, with or without /v1 or a route."""
    text = text.strip() if "://" in text else f"http://{text.strip()}"
    try:
        parts = urlsplit(text)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise SetupError(f"{text!r} is not an http or https URL")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}/v1"


def key_headers(url: str, api_key: str) -> dict[str, str]:
    """The headers that send the value of OPENAI_API_KEY, which may be empty, to `url`."""
    if "@" in url:
        raise SetupError("the URL cannot hold a password; put the key in OPENAI_API_KEY")
    if not re.fullmatch(r"[!-~]*", key := api_key.strip()):
        raise SetupError("OPENAI_API_KEY has a space or is not ASCII")
    return {"Authorization": f"Bearer {key}"} if key else {}
