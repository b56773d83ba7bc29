"""An endpoint's address, as people type it."""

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
