"""Streamed chat requests of known lengths, from a cheap client that checks each reply."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path

import httptools

from protocol.model import load_tokenizer
from router.text.chat_template import ChatTemplate, Conversation
from worker.engines.sim.words import word_tokens

Messages = list[dict[str, str]]


class Prompts:
    """Random words of one token each, so that no two prompts share a block by chance."""

    def __init__(self, model: Path) -> None:
        self._tokenizer = load_tokenizer(model)
        self._template = ChatTemplate(model)
        self._words = [self._tokenizer.decode([token]) for token in word_tokens(model)]
        self._rng = random.Random(0)

    def message(self, role: str, tokens: int) -> dict[str, str]:
        words = self._rng.choices(self._words, k=tokens - 1)
        return {"role": role, "content": "So" + "".join(words)}

    def ending_in_news(self, earlier: Messages, total_tokens: int, count: int) -> list[Messages]:
        """Each has a last message of its own, which brings the prompt to that many tokens."""
        text = self._template.render(Conversation([*earlier, self.message("user", 1)]))
        lacking = total_tokens - len(self._tokenizer.encode(text, add_special_tokens=False))
        assert lacking > 0
        return [[*earlier, self.message("user", 1 + lacking)] for _ in range(count)]


def chat_request(model: str, messages: Messages, max_tokens: int) -> bytes:
    body = {"model": model, "messages": messages, "max_tokens": max_tokens}
    data = json.dumps(body | {"stream": True, "ignore_eos": True}).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


@dataclass
class Answer:
    first_event_s: float
    last_event_s: float
    body: bytes

    def text_events(self) -> int:
        """Raises unless the reply ran to its limit."""
        *events, done = self.body.removesuffix(b"\n\n").split(b"\n\n")
        assert done == b"data: [DONE]", self.body[-500:]
        chunks = [json.loads(each[6:]) for each in events if each.startswith(b"data: ")]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert choices[-1]["finish_reason"] == "length", choices[-1]
        return sum(bool(choice["delta"].get("content")) for choice in choices)


class ChatClient(asyncio.Protocol):
    """One connection, kept alive."""

    @classmethod
    async def connect(cls, port: int) -> "ChatClient":
        return (await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port))[1]

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[Answer] | None = None

    def ask(self, request: bytes) -> "asyncio.Future[Answer]":
        self._answer = asyncio.get_running_loop().create_future()
        self._chunks: list[bytes] = []
        self._sent_s = time.perf_counter()
        self.transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        if not self._chunks:
            self._first_s = time.perf_counter() - self._sent_s
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        last_s = time.perf_counter() - self._sent_s
        self._answer.set_result(Answer(self._first_s, last_s, b"".join(self._chunks)))

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(error or ConnectionError("the server hung up"))


async def ask_all(port: int, requests: list[bytes], at_once: int, gap_s: float) -> list[Answer]:
    waiting, answers = iter(requests), []

    async def keep_asking() -> None:
        client = await ChatClient.connect(port)
        for request in waiting:
            if gap_s:
                await asyncio.sleep(gap_s)
            answers.append(await client.ask(request))
        client.transport.close()

    await asyncio.gather(*(keep_asking() for _ in range(at_once)))
    return answers
