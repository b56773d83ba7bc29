"""A stack for testing the API: always split, with a strict client and a model to script."""

import io
import json
import os
from contextlib import contextmanager
from unittest import mock

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from protocol.model import load_tokenizer
from router.tenants.settings import TenantSettings
from tests.support.stack import MODEL, Stack, plain_http_client
from tests.support.word_model import EOS
from tests.support.workers import worker_spec
from worker.engines.sim.model import SimModel
from worker.engines.sim.settings import SimSettings

HELLO = [{"role": "user", "content": "good day"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def key_of(tenant):
    return f"key-of-{tenant}"


def bearer(tenant):
    return {"Authorization": f"Bearer {key_of(tenant)}"}


class ApiStack(Stack):
    def __init__(self, folder, engine="sim", *, step_ms=0, api=None, tenants=None, **settings):
        """`tenants` maps a name to its settings. Its key is `key_of(name)`."""
        sim = SimSettings(step_ms=step_ms, prefill_tokens_per_s=1e9)
        specs = [worker_spec(folder, role, engine, sim=sim) for role in ("prefill", "decode")]
        self._tenants = tuple(
            TenantSettings(name, f"KEY_{name}", **each) for name, each in (tenants or {}).items()
        )
        super().__init__(*specs, api=api, tenants=self._tenants, **{"split": "always"} | settings)
        self.tokenizer = load_tokenizer(folder)
        # Every order that the API has given the dispatcher.
        self.orders = []

    async def __aenter__(self):
        keys = {each.api_key_env: key_of(each.name) for each in self._tenants}
        with mock.patch.dict(os.environ, keys):
            await super().__aenter__()
        await self.client.close()
        self.client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            default_headers={"X-Baton-Trace": "1"},
            http_client=plain_http_client(),
            _strict_response_validation=True,
        )
        submit = self.router.model.dispatcher.submit

        def record(state):
            self.orders.append(state.template)
            submit(state)

        self.router.model.dispatcher.submit = record
        return self

    @contextmanager
    def saying(self, reply):
        """Meanwhile sim workers answer with this text, or these tokens, and then end their turn."""
        if isinstance(reply, str):
            reply = self.tokenizer.encode(reply, add_special_tokens=False).ids

        def draw(_model, chunk):
            order = next(o for o in reversed(self.orders) if o.sampling.seed == chunk.sampling.seed)
            at = chunk.start + len(chunk.tokens) - order.prompt_tokens
            return reply[at] if at < len(reply) else EOS

        with mock.patch.object(SimModel, "_draw", draw):
            yield

    def last_prompt(self):
        tokens = memoryview(self.orders[-1].packed_tokens).cast("I").tolist()
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    async def chat(self, messages=HELLO, tenant=None, **options):
        client = self.client.with_options(api_key=key_of(tenant)) if tenant else self.client
        options = {"max_tokens": 300, "temperature": 0} | options
        return await client.chat.completions.create(model=MODEL, messages=messages, **options)

    async def gathered_chat(self, messages=HELLO, **options):
        """Streamed, and put together by the official client's own accumulator."""
        state = ChatCompletionStreamState()
        usage = {"include_usage": True}
        async for chunk in await self.chat(messages, stream=True, stream_options=usage, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    async def post(self, path, body, headers=None):
        """The status and the JSON; for a stream, the JSON of each event."""
        data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
        async with self.http.post(path, data=data, headers=headers) as response:
            text = await response.text()
        if response.content_type != "text/event-stream":
            return response.status, json.loads(text)
        return response.status, sse_data(text)


def sse_data(text):
    """Split as the most eager client would, at anything that Unicode calls the end of a line."""
    lines = [line for line in text.splitlines() if line and not line.startswith("event: ")]
    assert all(line.startswith("data: ") for line in lines)
    return [each if (each := line[6:]) == "[DONE]" else json.loads(each) for line in lines]
