"""Calls the admin routes of a running cluster."""

import asyncio
from typing import Any

import aiohttp
import msgspec

from cluster.tools.endpoint_url import base_url, key_headers
from protocol.errors import SetupError

Json = dict[str, Any]
_TIMEOUT_S = 15
_MAX_ERROR_BYTES = 1 << 16
# By the error's code.
_ADVICE = {
    **dict.fromkeys(
        ("missing_api_key", "invalid_api_key", "not_admin"), "set OPENAI_API_KEY to an admin key"
    ),
    "last_worker": "to drain it anyway, pass --force",
}


class Source:
    def __init__(self, url: str, api_key: str) -> None:
        self._url = base_url(url.strip().rstrip("/").removesuffix("/status"))
        self._headers = key_headers(self._url, api_key)

    def read(self) -> Json:
        """`/v1/cluster`, with the last minute's figures under `activity`. Raises SetupError."""
        cluster = self.call("GET", "cluster", "router_pool")
        activity = self.call("GET", "cluster/activity", "points")
        del activity["points"]
        return cluster | {"activity": activity}

    def call(self, method: str, path: str, expected_key: str) -> Json:
        """Calls an admin route under /v1. Raises SetupError."""
        return asyncio.run(_call(method, f"{self._url}/{path}", self._headers, expected_key))


async def _call(method: str, url: str, headers: dict[str, str], expected_key: str) -> Json:
    cause = "the response is not from a Baton router"
    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
    try:
        async with aiohttp.request(method, url, headers=headers, timeout=timeout) as response:
            if response.status != 200:
                cause = await _refusal(response)
            elif isinstance(answer := await response.json(), dict) and expected_key in answer:
                return answer
    # This is a ValueError too, so it comes first.
    except aiohttp.ClientConnectorCertificateError as error:
        cause = f"{error.certificate_error}; to trust a private authority, set SSL_CERT_FILE"
    except (aiohttp.ContentTypeError, ValueError):
        pass
    except aiohttp.ClientSSLError as error:
        cause = str(error)
    except aiohttp.ClientConnectorError:
        cause = "nothing answers there; start the cluster, or give --url"
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or f"no answer in {_TIMEOUT_S} s"
    raise SetupError(f"cannot {method.lower()} {url}: {cause}")


async def _refusal(response: aiohttp.ClientResponse) -> str:
    try:
        error = msgspec.json.decode(await response.content.read(_MAX_ERROR_BYTES))["error"]
        message, code = "".join(filter(str.isprintable, error["message"])), error["code"]
        advice = _ADVICE.get(code)
    except (ValueError, TypeError, KeyError):
        return f"HTTP {response.status}"
    return f"{message}; {advice}" if advice else f"HTTP {response.status}: {message}"
