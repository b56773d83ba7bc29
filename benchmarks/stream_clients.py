"""A process that holds thousands of endless streams open, and counts what they bring."""

import asyncio
import gc
import json
import random
import re
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from benchmarks.bare_cluster import next_message
from tests.support.word_model import VOCAB_SIZE, ids_of

MAX_TOKENS = 100_000
_PROMPT_TOKENS = 32
# Well within a server's backlog.
_OPENING_AT_ONCE = 100
# One stream in this many keeps its text, to be checked.
_KEPT_ONE_IN = 200


class Count(NamedTuple):
    at_s: float
    events: int
    tokens: int
    # Since the last count.
    streams_heard_from: int
    streams_broken: int


class _Stream(asyncio.Protocol):
    def __init__(self, prompt: list[int], keeps_text: bool) -> None:
        self.prompt = prompt
        self.kept: list[bytes] | None = [] if keeps_text else None
        self.events = self.spaces = self.counted_events = 0
        self.is_broken = False
        self.begun: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.Transport) -> None:
        options = {"max_tokens": MAX_TOKENS, "temperature": 0, "stream": True, "ignore_eos": True}
        body = json.dumps({"prompt": self.prompt} | options).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-length: %d\r\n\r\n"
        transport.write(head % len(body) + body)

    def data_received(self, data: bytes) -> None:
        # An event has a space after `data:`, and one before each of the word model's tokens.
        self.events += data.count(b"\n\n")
        self.spaces += data.count(b" ")
        if data.endswith(b"\r\n0\r\n\r\n"):
            self.is_broken = True
        if self.kept is not None:
            self.kept.append(data)
        if not self.begun.done():
            self.begun.set_result(data)

    def connection_lost(self, _error: Exception | None) -> None:
        self.is_broken = True

    def kept_tokens(self) -> list[int]:
        return ids_of(b"".join(re.findall(rb'"text":"(.*?)"', b"".join(self.kept))).decode())


async def serve_clients(pipe: Connection, ports: list[int], count: int, seed: int) -> None:
    """Answers once each stream has a token; then `count` with a Count, and `texts` with some."""
    rng, loop = random.Random(seed), asyncio.get_running_loop()
    streams = [
        _Stream(rng.choices(range(30, VOCAB_SIZE), k=_PROMPT_TOKENS), at % _KEPT_ONE_IN == 0)
        for at in range(count)
    ]
    opening = asyncio.Semaphore(_OPENING_AT_ONCE)

    async def open_stream(at: int) -> None:
        async with opening:
            await loop.create_connection(lambda: streams[at], "127.0.0.1", ports[at % len(ports)])
        assert (beginning := await streams[at].begun).startswith(b"HTTP/1.1 200"), beginning

    await asyncio.gather(*map(open_stream, range(count)))
    gc.freeze()
    pipe.send(None)
    while await next_message(pipe) == "count":
        events, spaces = sum(each.events for each in streams), sum(each.spaces for each in streams)
        heard_from = sum(each.events > each.counted_events for each in streams)
        broken = sum(each.is_broken for each in streams)
        for each in streams:
            each.counted_events = each.events
        pipe.send(Count(time.monotonic(), events, spaces - events, heard_from, broken))
    pipe.send([(each.prompt, each.kept_tokens()) for each in streams if each.kept is not None])
