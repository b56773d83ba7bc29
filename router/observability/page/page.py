"""Makes one self-contained document of the page's files."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

_SCRIPTS = (
    "elements.js",
    "refill.js",
    "requests.js",
    "charts.js",
    "models.js",
    "pools.js",
    "cluster.js",
    "prompt.js",
    "main.js",
)


@cache
def status_page() -> tuple[str, str]:
    """The HTML, and a Content-Security-Policy under which nothing else runs or loads."""
    style, script = _read("page.css"), "\n".join(['"use strict";', *map(_read, _SCRIPTS)])
    html = _read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    return html, policy


def _read(name: str) -> str:
    return files("router.observability.page").joinpath(name).read_text("utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
