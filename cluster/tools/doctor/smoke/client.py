"""The requests that a smoke test makes of its cluster."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self

import aiohttp

from router.generation.options import Json

# A first request may compile kernels, and a large model on a CPU is slow.
REQUEST_TIMEOUT_S = 300
_ERROR_CHARS = 300


class CheckFailed(Exception):
    """Its message is the detail of a `fail` line."""

    def __init__(self, detail: str, remedy: str = "") -> None:
        super().__init__(detail)
        self.remedy = remedy


class Unsupported(CheckFailed):
    """The engine has said that it lacks what a request asks for."""


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    text: str
    cached_tokens: int
    # The `baton` object that X-Baton-Trace adds.
    trace: Json
    # As the completions API gives them, if they were asked for.
    logprobs: Json | None


class Client:
    def __init__(self, url: str, api_key: str) -> None:
        # Every worker that has served a reply.
        self.worker_ids: set[str] = set()
        self._url = url
        self._headers = {"Authorization": f"Bearer {api_key}", "X-Baton-Trace": "1"}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            self._url,
            headers=self._headers,
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, path: str, body: Json | None = None) -> Any:
        """A GET if there is no body. Like every method here, it raises CheckFailed."""
        async with self._request(path, body) as response:
            return await response.json()

    async def complete(self, request: Json) -> Reply:
        """A greedy reply. Unless the request has a `cache_salt`, no cache has its prompt."""
        answer = await self.ask("/v1/completions", _greedy(request) | {"return_token_ids": True})
        choice, trace = answer["choices"][0], answer["baton"]
        self.worker_ids |= {trace["prefill_worker"], trace["decode_worker"]} - {None}
        cached_tokens = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Reply(choice["token_ids"], choice["text"], cached_tokens, trace, choice["logprobs"])

    async def abandon(self, request: Json, after_s: float) -> None:
        """Starts a stream, and disconnects this long after its first token."""
        stream = {"stream": True, "return_token_ids": True}
        async with self._request("/v1/completions", _greedy(request) | stream) as response:
            async for line in response.content:
                if line.startswith(b"data:"):
                    break
            if after_s:
                await asyncio.sleep(after_s)
            response.close()

    @asynccontextmanager
    async def _request(self, path: str, body: Json | None) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(method, path, json=body) as response:
                if response.status != HTTPStatus.OK:
                    raise await _error_of(path, response)
                yield response
        except TimeoutError:
            raise CheckFailed(f"{path} did not answer within {REQUEST_TIMEOUT_S} s") from None
        except aiohttp.ClientError as error:
            raise CheckFailed(f"{path} failed: {error}") from None


def _greedy(request: Json) -> Json:
    return {"temperature": 0, "cache_salt": secrets.token_hex(8)} | request


async def _error_of(path: str, response: aiohttp.ClientResponse) -> CheckFailed:
    # HAProxy answers by itself while no router is running.
    is_json = response.content_type == "application/json"
    error = (await response.json()).get("error", {}) if is_json else {}
    message = str(error.get("message", response.reason))[:_ERROR_CHARS]
    if error.get("code") == "unsupported_parameter":
        return Unsupported(message)
    return CheckFailed(f"{path} answered HTTP {response.status}: {message}")
