"""Fetches the status of a running cluster."""

import asyncio
from typing import Any

import aiohttp

from cluster.tools.bench.client import error_message
from cluster.tools.endpoint_url import base_url, key_headers
from protocol.errors import SetupError

Json = dict[str, Any]
_TIMEOUT_S = 15


class Source:
    def __init__(self, url: str, api_key: str) -> None:
        self._url = base_url(url.strip().rstrip("/").removesuffix("/status"))
        self._headers = key_headers(self._url, api_key)

    def read(self) -> Json:
        """`/v1/cluster`, with the last minute's figures under `activity`. Raises SetupError."""
        return asyncio.run(self._read())

    async def _read(self) -> Json:
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_S)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as session:
            cluster = await _get(session, f"{self._url}/cluster", "router_pool")
            activity = await _get(session, f"{self._url}/cluster/activity", "points")
        del activity["points"]
        return cluster | {"activity": activity}


async def _get(session: aiohttp.ClientSession, url: str, expected_key: str) -> Json:
    cause = "the response is not from a Baton router"
    try:
        async with session.get(url) as response:
            if response.status in (401, 403):
                cause = f"{await error_message(response)}; set OPENAI_API_KEY to an admin key"
            elif response.status != 200:
                cause = f"HTTP {response.status}: {await error_message(response)}"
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
    raise SetupError(f"cannot get {url}: {cause}")
