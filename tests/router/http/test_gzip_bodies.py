import gzip
import json
import random
import tracemalloc

import pytest

from router.text.bounded_json import MAX_BODY_BYTES
from tests.support.api_stack import HELLO

pytestmark = pytest.mark.asyncio(loop_scope="module")
CHAT = "/v1/chat/completions"
GZIP = {"Content-Encoding": "gzip"}
# The padding does not compress well, so the body comes in several chunks and slices.
PADDING = random.Random(0).randbytes(300_000).hex()
BODY = json.dumps({"pad": PADDING, "messages": HELLO, "max_tokens": 6, "temperature": 0}).encode()
PACKED = gzip.compress(BODY, 1)


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("gzip", PACKED),
        ("X-GZIP", gzip.compress(BODY[: 1 << 16], 1) + gzip.compress(BODY[1 << 16 :], 1)),
        ("identity", BODY),
    ],
    ids=["gzip", "two members", "identity"],
)
async def test_an_encoded_body_gets_the_same_reply(words, encoding, data):
    _, plain = await words.post(CHAT, BODY)
    status, reply = await words.post(CHAT, data, {"Content-Encoding": encoding})
    assert (status, reply["choices"]) == (200, plain["choices"])


async def test_the_limit_is_on_the_decompressed_size(words):
    for extra_bytes, expected in ((0, 200), (1, 413)):
        data = gzip.compress(BODY.ljust(MAX_BODY_BYTES + extra_bytes), 1)
        assert (await words.post(CHAT, data, GZIP))[0] == expected


async def test_a_bomb_is_refused_in_bounded_memory(words):
    bomb = gzip.compress(b" " * (8 << 20)) * 256
    tracemalloc.start()
    try:
        status, reply = await words.post(CHAT, bomb, GZIP)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (status, reply["error"]["code"]) == (413, "request_too_large")
    assert "decompressed" in reply["error"]["message"]
    assert peak_bytes < 2 * MAX_BODY_BYTES


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (BODY, "incorrect header"),
        (PACKED[:-3], "ends too early"),
        (PACKED[:-8] + bytes(8), "incorrect data check"),
        (gzip.compress(b"") * 10_000, "members"),
        (gzip.compress(b"[" * 200), "nested"),
    ],
    ids=["not gzip", "cut", "checksum", "empty members", "deep"],
)
async def test_a_bad_gzip_body_is_refused_with_its_cause(words, data, cause):
    status, reply = await words.post(CHAT, data, GZIP)
    assert (status, cause in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize("encoding", ["br", "zstd", "deflate", "gzip, gzip"])
async def test_another_encoding_is_refused_by_name(words, encoding):
    async with words.http.post(CHAT, data=b"{}", headers={"Content-Encoding": encoding}) as reply:
        assert (reply.status, reply.headers["Accept-Encoding"]) == (415, "gzip")
        assert repr(encoding) in (await reply.json())["error"]["message"]
