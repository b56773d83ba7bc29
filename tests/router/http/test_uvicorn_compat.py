"""A release of uvicorn that lacks a private name must stop the start, and say so."""

import pytest
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from protocol.errors import SetupError
from router.http.fast_path import FastPath


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (uvicorn.config, "HTTP_PROTOCOLS"),
        (uvicorn.Server, "startup"),
        (HttpToolsProtocol, "on_message_complete"),
    ],
)
async def test_a_missing_name_is_named(monkeypatch, owner, name):
    is_table = name == "HTTP_PROTOCOLS"
    # uvicorn reads its own table, so that one can go only after the protocol is built.
    fast_path = FastPath(lambda _path: None) if is_table else None
    monkeypatch.delattr(owner, name)
    with pytest.raises(SetupError, match=rf"with uvicorn \S+, because \S+\.{name} is missing"):
        (fast_path or FastPath(lambda _path: None)).install()
