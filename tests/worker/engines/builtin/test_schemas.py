"""The real model's schema-guided replies, split over two workers behind the HTTP router."""

import asyncio
import json
import random

import jsonschema
import pytest

from tests.support.smollm import smollm_folder
from tests.support.stack import MODEL, Stack
from tests.support.workers import worker_spec
from worker.settings import Batching

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
WORD = {"type": "string", "maxLength": 12}
FIELDS = {
    "name": WORD,
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "alive": {"type": "boolean"},
    "colour": {"enum": ["red", "green", "grün", None]},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "price": {"type": "number", "minimum": 0, "maximum": 99, "multipleOf": 0.5},
    "tags": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 2},
    "nickname": {"anyOf": [WORD, {"type": "null"}]},
    "home": {"$ref": "#/$defs/place"},
}
SUBJECTS = ["a cat", "a pirate", "a teapot", "an astronaut", "a river"]


def record(properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def schema_of(names):
    return record({name: FIELDS[name] for name in names}) | {
        "$defs": {"place": record({"city": WORD})}
    }


def spec(role):
    folder = smollm_folder(weights=True)
    return worker_spec(folder, role, "builtin", batching=Batching(256, 64), max_context_tokens=512)


@pytest.fixture
async def stack():
    async with Stack(spec("prefill"), spec("decode"), split="always") as stack:
        yield stack


def ask(stack, schema, seed, **options):
    return stack.client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": f"Describe {SUBJECTS[seed % 5]} in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
        max_tokens=300,
        temperature=0.8,
        seed=seed,
        **options,
    )


async def test_a_hundred_split_replies_all_validate(stack):
    rng = random.Random(0)
    schemas = [schema_of(rng.sample(list(FIELDS), rng.randint(1, 3))) for _ in range(100)]
    replies = await asyncio.gather(*(ask(stack, each, seed) for seed, each in enumerate(schemas)))
    for schema, reply in zip(schemas, replies, strict=True):
        assert reply.choices[0].finish_reason == "stop"
        jsonschema.validate(json.loads(reply.choices[0].message.content), schema)
        assert reply.baton["prefill_worker"] not in (None, reply.baton["decode_worker"])
    await stack.wait_until_idle()


async def test_a_reply_whose_decode_worker_closes_midway_validates(stack):
    schema = schema_of(FIELDS)
    undisturbed = await ask(stack, schema, seed=1)
    pieces = []
    async for chunk in await ask(stack, schema, seed=1, stream=True):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 12:
            await stack.worker("decode").close()
    assert (chunk.choices[0].finish_reason, chunk.baton["migrations"]) == ("stop", 1)
    jsonschema.validate(json.loads("".join(pieces)), schema)
    assert "".join(pieces) == undisturbed.choices[0].message.content
