"""JSON over HTTP to one server, with every failure put into one line."""

import asyncio
import os
import re
from http import HTTPStatus
from typing import Self, TypeVar

import aiohttp
import msgspec

from cluster.tools.endpoint_url import base_url
from protocol.errors import SetupError
from router.generation.options import Json

Answer = TypeVar("Answer")

_CONNECT_TIMEOUT_S = 10
# A whole reply comes at once, and a large model on a CPU is slow.
_ANSWER_TIMEOUT_S = 900
# The scores of a million-token prompt fit.
_MAX_ANSWER_BYTES = 256 << 20
_RATE_LIMIT_TRIES = 8
_MAX_RETRY_AFTER_S = 60
_ERROR_CHARS = 300
_REFUSALS = (400, 404, 405, 422, 501)


class Refused(SetupError):
    """The server is up, but does not support this request."""


class Connection:
    def __init__(self, url: str, key_variable: str) -> None:
        if "@" in url.split("://", 1)[-1].partition("/")[0]:
            raise SetupError(f"a URL cannot hold a password; put the key in {key_variable}")
        self.url = base_url(url).removesuffix("/v1")
        if not re.fullmatch(r"[!-~]*", key := os.environ.get(key_variable, "").strip()):
            raise SetupError(f"{key_variable} has a space or is not ASCII")
        self._key_variable = key_variable
        self._headers = {"X-Baton-Trace": "1"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def __aenter__(self) -> Self:
        # A kept connection may be closed by its server just as it is used again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(headers=self._headers, connector=connector)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, path: str, body: Json | None, shape: type[Answer]) -> Answer:
        """A GET if there is no body. Raises Refused, or SetupError for any other failure."""
        url = self.url + path
        try:
            status, content = await self._send(url, body)
        except TimeoutError:
            raise SetupError(f"{url} did not answer in time") from None
        except aiohttp.ClientSSLError as error:
            raise SetupError(f"cannot reach {self.url}: {error}") from None
        except aiohttp.ClientConnectorError:
            raise SetupError(f"nothing answers at {self.url}") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            raise SetupError(f"{url} failed: {str(error)[:_ERROR_CHARS]}") from None
        if status != HTTPStatus.OK:
            message = f"{url} answered HTTP {status}{_explanation(content)}"
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                message += f"; put its key in {self._key_variable}"
            raise (Refused if status in _REFUSALS else SetupError)(message)
        try:
            return msgspec.json.decode(content, type=shape)
        except (ValueError, RecursionError) as error:
            raise Refused(f"{url} does not answer as expected: {error}") from None

    async def _send(self, url: str, body: Json | None) -> tuple[int, bytes]:
        limit_s = _CONNECT_TIMEOUT_S if body is None else _ANSWER_TIMEOUT_S
        timeout = aiohttp.ClientTimeout(total=limit_s, sock_connect=_CONNECT_TIMEOUT_S)
        tries = 0
        while True:
            # Neither the prompts nor the key may go where the user did not send them.
            async with self._session.request(
                "POST" if body else "GET", url, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                tries += 1
                if response.status != HTTPStatus.TOO_MANY_REQUESTS or tries == _RATE_LIMIT_TRIES:
                    return response.status, await _read_bounded(response.content)
                wait = response.headers.get("Retry-After", "")
            await asyncio.sleep(min(int(wait) if wait.isdecimal() else tries, _MAX_RETRY_AFTER_S))


async def _read_bounded(stream: aiohttp.StreamReader) -> bytes:
    content = bytearray()
    async for chunk in stream.iter_any():
        content += chunk
        if len(content) > _MAX_ANSWER_BYTES:
            raise ValueError(f"its answer is over {_MAX_ANSWER_BYTES >> 20} MiB")
    return bytes(content)


def _explanation(content: bytes) -> str:
    try:
        document = msgspec.json.decode(content, type=Json)
    except (ValueError, RecursionError):
        return ""
    error = document.get("error") or document
    message = error.get("message") or error if isinstance(error, dict) else error
    return f": {str(message)[:_ERROR_CHARS]}"
