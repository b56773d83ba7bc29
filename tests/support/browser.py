"""Headless Chromium, driven over its DevTools protocol."""

import asyncio
import base64
import itertools
import os
import signal
import subprocess
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from tests.support.observed import require_program
from tests.support.waiting import DEADLINE_S, eventually

_FLAGS = [
    "--headless",
    # The sandbox does not start as root, and the only page is our own.
    "--no-sandbox",
    "--disable-gpu",
    "--hide-scrollbars",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
]


class Tab:
    def __init__(self, socket):
        self._socket = socket
        self._ids = itertools.count(1)
        self._events = []

    @property
    def requested_urls(self):
        return [each["request"]["url"] for each in self._heard("Network.requestWillBeSent")]

    @property
    def faults(self):
        """Uncaught exceptions, and whatever the page's own policy blocked."""
        entries = [each["entry"] for each in self._heard("Log.entryAdded")]
        blocked = [each for each in entries if each["source"] != "network"]
        return self._heard("Runtime.exceptionThrown") + blocked

    async def call(self, method, **params):
        call_id = next(self._ids)
        await self._socket.send_json({"id": call_id, "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=DEADLINE_S)).get("id") != call_id:
            self._events.append(message)
        assert "result" in message, message
        return message["result"]

    async def evaluate(self, expression):
        answer = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    async def text(self, selector):
        """What a reader sees of it, with each run of white space as one space."""
        script = (
            f"(e => e?.checkVisibility() ? e.innerText : '')(document.querySelector({selector!r}))"
        )
        return " ".join((await self.evaluate(script)).split())

    async def wait_for(self, selector, words):
        deadline_s = time.monotonic() + DEADLINE_S
        while words not in (text := await self.text(selector)):
            assert time.monotonic() < deadline_s, (words, await self.text("body"), self.faults)
            await asyncio.sleep(0.05)
        return text

    async def wait_until(self, expression):
        deadline_s = time.monotonic() + DEADLINE_S
        while not await self.evaluate(expression):
            assert time.monotonic() < deadline_s, (expression, await self.text("body"), self.faults)
            await asyncio.sleep(0.05)

    async def submit(self, selector, text):
        """Types into a field, in place of what it held, and presses its form's button."""
        field = f"document.querySelector({selector!r})"
        await self.evaluate(f"{field}.focus(); {field}.select()")
        await self.evaluate("document.execCommand('delete')")
        await self.call("Input.insertText", text=text)
        await self.evaluate(f"{field}.form.querySelector('button').click()")

    async def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.call("Emulation.setDeviceMetricsOverride", **metrics)

    async def screenshot(self):
        return base64.b64decode((await self.call("Page.captureScreenshot"))["data"])

    def _heard(self, method):
        return [each["params"] for each in self._events if each.get("method") == method]


@asynccontextmanager
async def open_tab(url):
    require_program("chromium", "chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        process = await asyncio.create_subprocess_exec(
            *["chromium", *_FLAGS, f"--user-data-dir={profile}"],
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            port_file = Path(profile, "DevToolsActivePort")
            await eventually(lambda: port_file.exists() and "\n" in port_file.read_text())
            async with aiohttp.ClientSession() as http:
                opened = await http.put(f"http://127.0.0.1:{_first_line(port_file)}/json/new")
                address = (await opened.json())["webSocketDebuggerUrl"]
                async with http.ws_connect(address, max_msg_size=0) as socket:
                    tab = Tab(socket)
                    for domain in ("Network", "Runtime", "Log"):
                        await tab.call(f"{domain}.enable")
                    await tab.resize(1360, 900)
                    await tab.call("Page.navigate", url=url)
                    yield tab
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


def _first_line(path):
    return path.read_text().splitlines()[0]
