"""HTTPS on the API's port, which each node's HAProxy terminates.

HAProxy starts before the application and is told nothing of its configuration, and Serve's own TLS
options do not reach it. So each router announces `router.https` in Ray's key-value store as it
starts, and HAProxy's managers follow that. This works however the cluster was launched.
"""

import asyncio
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

import msgspec
from ray.exceptions import RayError

from cluster.ray import compat
from protocol.errors import SetupError
from protocol.logs import log
from router.settings import HttpsSettings

_NAMESPACE = b"baton"
_WANTED, _APPLIED = b"https_wanted", b"https_applied"
_POLL_S = 1
_STORE_TIMEOUT_S = 5
_APPLY_TIMEOUT_S = 60
_BIND = "bind {{ config.frontend_host }}:{{ config.frontend_port }}"
_HTTPS_RULES = """\
{% if config.certificate.path %} ssl crt {{ config.certificate.path }} alpn http/1.1{% endif %}
    {%- if config.certificate.is_missing %}
    http-request return status 503 content-type text/plain string 'router.https has no certificate'
    {%- endif %}"""


def announce_https(https: HttpsSettings | None) -> None:
    """For a router that is starting. Raises SetupError if its port would be left without TLS."""
    if https is not None:
        https.check()
    store = compat.KeyValueStore(_NAMESPACE, timeout_s=None)
    store.put(_WANTED, wanted := msgspec.json.encode(https and https.with_absolute_paths()))
    deadline_s = time.monotonic() + _APPLY_TIMEOUT_S
    while https is not None and store.get(_APPLIED) != wanted:
        if time.monotonic() > deadline_s:
            raise SetupError(
                f"router.https is set, but after {_APPLY_TIMEOUT_S} s no HAProxy has loaded the "
                "certificate: start Ray with the environment that `baton render serve` lists, or "
                "run `serve shutdown` if an earlier release of Baton started Serve"
            )
        time.sleep(_POLL_S / 4)


def with_https(template: str) -> str:
    """HAProxy's configuration, reading a `Certificate` from `config.certificate`."""
    if _BIND not in template:
        difference = "HAProxy's configuration binds its HTTP port in another way"
        raise compat.unsupported_ray(difference, compat.SUPERVISE_HAPROXY)
    return template.replace(_BIND, _BIND + _HTTPS_RULES)


class Certificate:
    """What one node's HAProxy is to serve.

    HAProxy reads a checked copy of the files, so a renewal that is half written cannot stop it
    from reloading. The copy has no name on disk, and disappears with this process.
    """

    def __init__(self) -> None:
        self._copy: IO[bytes] | None = None
        self._is_wanted = False
        self._pem = b""
        self._problem = ""

    @classmethod
    def announced(cls) -> "Certificate":
        certificate = cls()
        certificate.update(_settings(compat.KeyValueStore(_NAMESPACE, None).get(_WANTED)))
        return certificate

    @property
    def path(self) -> str | None:
        """A PEM file with the certificate and its key. None means plain HTTP."""
        return f"/proc/{os.getpid()}/fd/{self._copy.fileno()}" if self._copy else None

    @property
    def is_missing(self) -> bool:
        """HAProxy then refuses every request, so that the API is never served unencrypted."""
        return self._is_wanted and self._copy is None

    def update(self, https: HttpsSettings | None) -> bool:
        """Returns whether HAProxy has to be reloaded. Unusable files leave the last good copy."""
        pem = b"" if https is None else self._read(https)
        if (https is not None, pem) == (self._is_wanted, self._pem):
            return False
        previous, self._copy = self._copy, None
        self._is_wanted, self._pem = https is not None, pem
        if pem:
            self._copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (kept for HAProxy)
            self._copy.write(pem)
        if previous is not None:
            previous.close()
        return True

    async def follow(self, lock: asyncio.Lock, reload: Callable[[], Awaitable[None]]) -> NoReturn:
        """Applies each new announcement and each renewal. `lock` keeps out other reloads."""
        store = compat.KeyValueStore(_NAMESPACE, _STORE_TIMEOUT_S)
        confirmed, needs_reload = None, False
        while True:
            await asyncio.sleep(_POLL_S)
            # The next round tries again. Serve has logged the cause of a reload that failed.
            with suppress(RayError, OSError, RuntimeError):
                wanted = await asyncio.to_thread(store.get, _WANTED)
                async with lock:
                    needs_reload |= await asyncio.to_thread(self.update, _settings(wanted))
                    if needs_reload:
                        await reload()
                        needs_reload = False
                if wanted and wanted != confirmed and not self.is_missing:
                    await asyncio.to_thread(store.put, _APPLIED, wanted)
                    confirmed = wanted

    def _read(self, https: HttpsSettings) -> bytes:
        try:
            pem = b"\n".join(Path(name).read_bytes() for name in (https.cert_file, https.key_file))
            if pem != self._pem:
                https.check()
        except (OSError, SetupError) as error:
            if self._problem != str(error):
                log.error("HAProxy cannot load the certificate of router.https: %s", error)
            self._problem = str(error)
            return self._pem
        self._problem = ""
        return pem


def _settings(announcement: bytes | None) -> HttpsSettings | None:
    https: HttpsSettings | None = msgspec.json.decode(
        announcement or b"null", type=HttpsSettings | None
    )
    return https
