"""Receives an HTTP request's body, within a deadline and a budget of memory."""

import asyncio

from protocol.errors import RequestError
from router.generation.budget import Budget, Claim
from router.generation.errors import client_gone
from router.http.connection import ARRIVED_KEY
from router.http.content_encoding import GzipDecoder, is_gzip
from router.http.context import RequestContext
from router.text.bounded_json import MAX_BODY_BYTES, Body, JsonGauge, too_large

# For all the bodies that are still arriving: a dozen of the largest, and many smaller ones.
MAX_ARRIVING_BYTES = 256 << 20


class _NoGauge(JsonGauge):
    def feed(self, chunk: bytes) -> None:
        """A binary body has no structure to measure."""


async def read_body(
    context: RequestContext, budget: Budget, timeout_s: float, *, is_json: bool = True
) -> Body:
    gauge = JsonGauge() if is_json else _NoGauge()
    stated = context.header(b"content-length") or ""
    stated_bytes = int(stated) if stated.isdecimal() else 0
    if stated_bytes > MAX_BODY_BYTES:
        raise too_large(f"{MAX_BODY_BYTES >> 20} MiB")
    encoding = context.header(b"content-encoding")
    receive = _receive_gzip_body if encoding and is_gzip(encoding) else _receive_body
    if context.scope.get(ARRIVED_KEY):
        return await receive(context, budget, stated_bytes, gauge)
    try:
        async with asyncio.timeout(timeout_s):
            return await receive(context, budget, stated_bytes, gauge)
    except TimeoutError:
        late = f"the body did not arrive within {timeout_s:g} s"
        raise RequestError(late, status=408, code="slow_client") from None


async def _receive_body(
    context: RequestContext, budget: Budget, stated_bytes: int, gauge: JsonGauge
) -> Body:
    chunk, has_more = await _receive_chunk(context, gauge, 0)
    if not has_more:
        # Nothing is held while the client is waited for, so stalled uploads cannot keep this out.
        return Body(chunk, gauge.objects)
    with Claim(budget, context.tenant_name) as claim:
        # Only bytes that have come are counted, or a few headers could take the whole budget.
        budget.check(claim, stated_bytes)
        data = bytearray(chunk)
        while has_more:
            claim.resize(len(data))
            chunk, has_more = await _receive_chunk(context, gauge, len(data))
            data += chunk
        return Body(bytes(data), gauge.objects)


async def _receive_gzip_body(
    context: RequestContext, budget: Budget, stated_bytes: int, gauge: JsonGauge
) -> Body:
    """The size limit holds both for the bytes that are sent and for what they decompress to."""
    decoder, data = GzipDecoder(), bytearray()
    received_bytes, has_more = 0, True
    with Claim(budget, context.tenant_name) as claim:
        budget.check(claim, stated_bytes)
        while has_more:
            chunk, has_more = await _receive_chunk(context, _NoGauge(), received_bytes)
            received_bytes += len(chunk)
            for decoded in decoder.slices(chunk):
                if len(data) + len(decoded) > MAX_BODY_BYTES:
                    raise too_large(f"{MAX_BODY_BYTES >> 20} MiB once it is decompressed")
                gauge.feed(decoded)
                data += decoded
                claim.resize(len(data))
                # One chunk can decompress to the whole limit, and streams must not wait for that.
                await asyncio.sleep(0)
        decoder.finish()
        return Body(bytes(data), gauge.objects)


async def _receive_chunk(
    context: RequestContext, gauge: JsonGauge, received_bytes: int
) -> tuple[bytes, bool]:
    """The next part of the body, and whether more will follow."""
    message = await context.receive()
    if message["type"] != "http.request":
        raise client_gone()
    chunk = message.get("body", b"")
    if received_bytes + len(chunk) > MAX_BODY_BYTES:
        raise too_large(f"{MAX_BODY_BYTES >> 20} MiB")
    gauge.feed(chunk)
    return chunk, message.get("more_body", False)
