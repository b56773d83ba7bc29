"""A stack that is built from a configuration with `models`, as `cluster.app` would build it."""

import hashlib
import json
import string

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from tests.support.api_stack import bearer, key_of, sse_data
from tests.support.stack import Stack
from tests.support.word_model import save_weightless_model

QUICK_SIM = {
    "engine": "sim",
    "sim": {"step_ms": 0, "prefill_tokens_per_s": 1e9},
    "transfer": {"transport": "grpc"},
    "pools": {"decode": {"kv_cache_tokens": 8192}},
}


def save_shouting_model(folder):
    """A word model with another tokeniser: its words are in capitals."""
    path = save_weightless_model(folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    words = tokenizer["model"]["vocab"]
    tokenizer["model"] |= {"vocab": {w.upper(): i for w, i in words.items()}, "unk_token": "<UNK>"}
    # The sim engine draws from the common words that it finds, which it writes in lower case.
    capitals = [
        {"type": "Replace", "pattern": {"String": letter}, "content": letter.upper()}
        for letter in string.ascii_lowercase
    ]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": capitals}
    path.write_text(json.dumps(tokenizer))
    return folder


def tenant(name, **settings):
    digest = hashlib.sha256(key_of(name).encode()).hexdigest()
    return {"name": name, "api_key_sha256": [digest]} | settings


class ModelsStack(Stack):
    def __init__(self, document, *, without_workers=()):
        """It starts one worker for each pool, except for the models in `without_workers`."""
        self.blueprint = draw_blueprint(parse_config(QUICK_SIM | document), 0)
        models = self.blueprint.by_model()
        super().__init__(
            *(spec for n, each in models.items() if n not in without_workers for spec in each.pools)
        )

    def routing_spec(self):
        return self.blueprint.routing

    async def call(self, path, body=None, tenant=None, headers=None):
        """The status and the JSON of a POST, or of a GET if there is no body."""
        headers = (bearer(tenant) if tenant else {}) | (headers or {})
        method = "GET" if body is None else "POST"
        async with self.http.request(method, path, json=body, headers=headers) as response:
            text = await response.text()
        is_stream = response.content_type == "text/event-stream"
        return response.status, sse_data(text) if is_stream else json.loads(text)

    async def chat(self, model, text="good day", tenant=None, headers=None, **options):
        body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 4}
        return await self.call("/v1/chat/completions", body | options, tenant, headers)
