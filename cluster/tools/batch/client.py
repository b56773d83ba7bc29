"""Sends one row to the cluster, and says what kind of answer came back."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Literal

import aiohttp
import msgspec

from cluster.tools.batch.input_file import Row
from cluster.tools.batch.output_file import Json
from cluster.tools.endpoint_url import base_url, key_headers
from protocol.errors import SetupError

# A reply is not streamed, so nothing arrives until its last token.
_TIMEOUT = aiohttp.ClientTimeout(total=2 * 3600, sock_connect=30)
_UNAVAILABLE_CODES = ("not_ready", "shutting_down")
_MAX_RETRY_AFTER_S = 600
_CHECK_TIMEOUT = aiohttp.ClientTimeout(total=30)
# aiohttp wants a larger body as a file, which it then sends in parts.
_LARGE_BODY_BYTES = 1 << 20


@dataclass(frozen=True)
class Answer:
    # final: the row's result, good or bad. refused: a 429. failed: the cluster took the request and
    # could not finish it. unavailable: the cluster is down, which is no fault of the row's.
    kind: Literal["final", "refused", "failed", "unavailable"]
    # As the output file has them.
    response: Json | None
    error: Json | None
    retry_after_s: float = 0
    queue_s: float = 0
    prefill_s: float = 0


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url.removesuffix("/v1")

    async def list_models(self) -> list[str]:
        """Raises SetupError, so that a wrong URL or key stops a run before it writes anything."""
        url = f"{self._url}/v1/models"
        try:
            async with self._session.get(url, timeout=_CHECK_TIMEOUT) as got:
                body = _json_object(await got.read())
                if got.status == 200:
                    return [str(each["id"]) for each in (body or {})["data"]]
                cause = (_bad_answer(got, {"body": body}).error or {})["message"]
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"{str(error) or 'no answer in time'}; check the cluster and --url"
        except (LookupError, TypeError):
            cause = "the response is not a list of models; check --url"
        raise SetupError(f"cannot get {url}: {cause}")

    async def send(self, row: Row) -> Answer:
        """Raises SetupError if the key is not accepted, since every other row would fail too."""
        headers = {"Content-Type": "application/json", "X-Baton-Trace": "1", "X-Request-Id": row.id}
        data = io.BytesIO(row.body) if len(row.body) > _LARGE_BODY_BYTES else row.body
        try:
            async with self._session.post(self._url + row.route, data=data, headers=headers) as got:
                body = _json_object(await got.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            return Answer("unavailable", None, _error(None, str(error) or "no answer in time"))
        response = {"status_code": got.status, "request_id": row.id, "body": body}
        if got.status == 200 and body is not None:
            trace = body.pop("baton", None) or {}
            prefill_ms = trace.get("prefill_ms", 0)
            # The first counts the wait in the router, and the second that on the decode worker.
            queue_ms = max(trace.get("first_token_ms", 0) - prefill_ms, trace.get("queue_ms", 0))
            return Answer("final", response, None, 0, queue_ms / 1e3, prefill_ms / 1e3)
        return _bad_answer(got, response)


@asynccontextmanager
async def connect(url: str, api_key: str) -> AsyncIterator[Client]:
    headers = key_headers(url := base_url(url), api_key)
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=_TIMEOUT
    ) as session:
        yield Client(session, url)


def _bad_answer(got: aiohttp.ClientResponse, response: Json) -> Answer:
    stated = (response["body"] or {}).get("error")
    is_from_router = isinstance(stated, dict)
    given: Json = stated if isinstance(stated, dict) else {}
    error = _error(given.get("code"), given.get("message") or f"HTTP {got.status}")
    if got.status in (401, 403):
        raise SetupError(f"{error['message']}; set OPENAI_API_KEY to a tenant's key")
    wait = got.headers.get("Retry-After", "")
    wait_s = min(float(wait), _MAX_RETRY_AFTER_S) if wait.isdecimal() else 0
    if got.status == 429:
        return Answer("refused", response, error, wait_s)
    if 400 <= got.status < 500 and got.status != 408:
        return Answer("final", response, error)
    if is_from_router and error["code"] not in _UNAVAILABLE_CODES:
        return Answer("failed", response, error, wait_s)
    return Answer("unavailable", response, error, wait_s)


def _error(code: str | None, message: str) -> Json:
    return {"code": code or "request_failed", "message": message}


def _json_object(data: bytes) -> Json | None:
    try:
        return msgspec.json.decode(data, type=Json)
    except msgspec.DecodeError:
        return None
