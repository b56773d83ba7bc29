import asyncio
import dataclasses

import pytest

from kvtransfer.exchange import parse_ticket
from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from tests.support.stack import Stack
from tests.support.waiting import eventually
from tests.support.workers import hand_off, make_order, random_prompt
from tests.trtllm_standin.executor import KV_BYTES_PER_TOKEN
from tests.trtllm_standin.model import greedy_reply
from tests.worker.engines.trtllm.helpers import (
    executor_of,
    guided_order,
    only_1_2,
    only_1_3,
    save_adapter,
)

PROMPT = random_prompt(40)


async def begin(prefill, **options):
    """A handed-off first token, and the order that continues it."""
    first = await prefill.run(make_order(PROMPT, prefill_only=True, **options))
    return first, make_order(PROMPT, first.tokens, ticket=first.ending.ticket, **options)


async def reference(worker):
    return (await worker.run(make_order(PROMPT))).tokens


async def test_every_field_of_the_hand_off_state_arrives(prefill, decode, monkeypatch):
    sent, offer = [], executor_of(prefill)._offer
    monkeypatch.setattr(
        executor_of(prefill), "_offer", lambda *args: sent.append(offer(*args)) or sent[0]
    )
    await hand_off(prefill, decode, PROMPT)
    arrived = executor_of(decode).history[-1].hand_off
    assert arrived == dataclasses.replace(sent[0], request_type="generation_only")


async def test_the_reply_comes_from_the_transferred_kv(prefill, decode):
    _, order = await begin(prefill)
    (kv_file,) = executor_of(prefill).transceiver._pins
    kv_file.write_text("1")
    assert (await decode.run(order)).tokens != (await reference(prefill))[1:]


async def test_a_transfer_is_metered_and_not_counted_as_cached(prefill, decode):
    _, cold = await hand_off(prefill, decode, PROMPT)
    totals = decode.server.exchange.meter.totals["nixl"]
    assert (totals.transfers, totals.bytes) == (1, 40 * KV_BYTES_PER_TOKEN)
    await eventually(lambda: decode.cached_keys)
    first, warm = await hand_off(prefill, decode, PROMPT)
    assert (cold.starts[0].cached_tokens, cold.starts[0].transport) == (0, "nixl")
    assert (warm.starts[0].cached_tokens, warm.starts[0].transferred_tokens) == (32, 8)
    assert first.starts[0].cached_tokens == 32


async def test_unread_blocks_stay_pinned_until_a_timeout_that_is_always_set(start):
    prefill = await start("prefill", transfer={"lease_s": 0.2, "timeout_s": 0.3})
    executor = executor_of(prefill)
    assert executor.transceiver.timeout_s == 0.5
    executor.transceiver.timeout_s = 3600
    first, _ = await begin(prefill)
    prefill.send(pb.Command(release=first.order_id))
    await prefill.wait_until_idle()
    assert executor.used_blocks() == 3
    executor.transceiver.timeout_s = 0.5
    await begin(prefill)
    await eventually(lambda: executor.used_blocks() == 3)


@pytest.mark.parametrize("cause", ["cancelled", "expired", "second stop token"])
async def test_a_decode_worker_reads_away_kv_that_no_request_will_use(start, cause):
    prefill = await start("prefill", transfer={"lease_s": 0.3 if cause == "expired" else 60})
    decode = await start("decode")
    await hand_off(prefill, decode, PROMPT, cache_salt="a")
    prompt = random_prompt(50)
    stops = [2, *greedy_reply(prompt, 1)] if cause == "second stop token" else []
    order = make_order(prompt, prefill_only=True, stop_token_ids=stops, cache_salt="b")
    first = await prefill.run(order)
    if cause == "cancelled":
        prefill.send(pb.Command(cancel=first.order_id))
    await eventually(lambda: not executor_of(prefill).used_blocks())
    # It is real KV, so it is cached for its own tenant.
    await eventually(lambda: decode.cached_keys >= set(block_keys(prompt, 16, root_key("b"))))
    await eventually(lambda: not executor_of(decode).requests)


async def test_a_cancel_between_the_lease_and_the_read_still_frees_the_kv(prefill, decode):
    _, order = await begin(prefill)
    service = prefill.server.exchange.service
    release = service.release

    async def cancel_meanwhile(lease):
        state = await release(lease)
        decode.server.worker.cancel(order.order_id)
        await asyncio.sleep(0)
        return state

    service.release = cancel_meanwhile
    decode.start(order)
    await eventually(lambda: not executor_of(prefill).used_blocks())


async def test_a_request_with_an_adapter_is_never_handed_off(start, tmp_path):
    pool = {"adapters": {"sql": save_adapter(tmp_path / "sql")}}
    prefill, decode = await start("prefill", pool=pool), await start("decode", pool=pool)

    def adapted(*args, **options):
        order = make_order(PROMPT, *args, **options)
        order.adapter = "sql"
        return order

    first = await prefill.run(adapted(prefill_only=True))
    rest = await decode.run(adapted(first.tokens, ticket=first.ending.ticket))
    assert first.tokens + rest.tokens == (await prefill.run(adapted())).tokens
    assert (rest.starts[0].transferred_tokens, executor_of(prefill).used_blocks()) == (0, 0)


@only_1_3
async def test_the_router_has_an_adapters_prompt_computed_only_once(spec_for, tmp_path):
    pool = {"adapters": {"sql": save_adapter(tmp_path / "sql")}}
    specs = [spec_for(role, pool=pool) for role in ("prefill", "decode")]
    async with Stack(*specs, split="always") as stack:
        reply = await stack.client.completions.create(model="sql", prompt=PROMPT, max_tokens=4)
        assert reply.baton["prefill_worker"] is None
        assert (await stack.greedy(PROMPT)).trace["transferred_tokens"] == len(PROMPT)


@only_1_3
async def test_the_python_transceiver_has_no_limit_on_a_prompt(start):
    pool = {"engine_args": {"cache_transceiver_config": {"max_tokens_in_buffer": 32}}}
    _, rest = await hand_off(await start("prefill", pool=pool), await start("decode"), PROMPT)
    assert rest.starts[0].transferred_tokens == len(PROMPT)


async def test_an_order_of_one_token_pins_nothing(prefill):
    await prefill.run(make_order(PROMPT, prefill_only=True, max_tokens=1))
    assert executor_of(prefill).used_blocks() == 0


async def test_a_second_stop_token_ends_a_hand_off_although_the_library_says_length(prefill):
    token = (await reference(prefill))[0]
    first = await prefill.run(make_order(PROMPT, prefill_only=True, stop_token_ids=[2, token]))
    assert (first.tokens, first.ending.reason) == ([token], pb.Ending.STOP)


async def test_a_ticket_is_read_only_once(start):
    prefill, decode = await start("prefill"), await start("decode", transfer={"timeout_s": 1})
    _, order = await begin(prefill)
    tokens = (await decode.run(order)).tokens
    order.order_id += 1 << 20
    again = await decode.run(order)
    assert (again.tokens, again.starts[0].transferred_tokens) == (tokens, 0)


@pytest.mark.parametrize("state", [b"\xc1", b"\x01", b"\x81\xa1x\x01", b"\x80"])
async def test_a_malformed_state_is_a_cache_miss(prefill, decode, state):
    _, order = await begin(prefill)
    ticket = parse_ticket(order.ticket)
    ticket.engine_state = state
    order.ticket = ticket.SerializeToString()
    assert (await decode.run(order)).tokens == (await reference(prefill))[1:]


@pytest.mark.parametrize("link", ["broken", "stalled"])
async def test_a_failed_transfer_is_a_cache_miss(start, link):
    prefill, decode = await start("prefill"), await start("decode", transfer={"timeout_s": 0.5})
    executor_of(decode).link = link
    first, rest = await hand_off(prefill, decode, PROMPT)
    assert first.tokens + rest.tokens == await reference(prefill)
    assert rest.starts[0].transferred_tokens == 0
    decode.server.engine.check_health()


async def test_a_cancel_during_a_transfer_waits_for_the_kv_and_then_aborts(prefill, decode):
    executor = executor_of(decode)
    executor.link = "stalled"
    _, order = await begin(prefill, max_tokens=4000)
    reading = decode.start(order)
    await eventually(lambda: executor.requests)
    (request,) = executor.requests
    decode.send(pb.Command(cancel=order.order_id))
    await decode.wait_until_idle()
    assert not request.aborted
    executor.link = "up"
    await eventually(lambda: not executor.requests)
    assert request.aborted
    assert (reading.tokens, reading.ending) == ([], None)


async def test_a_decode_worker_can_be_asked_for_a_hand_off(prefill, decode):
    first, rest = await hand_off(decode, prefill, PROMPT)
    assert first.tokens + rest.tokens == await reference(prefill)
    decode.server.engine.check_health()


@only_1_2
@pytest.mark.parametrize("small", ["prefill", "decode"])
async def test_a_prompt_beyond_the_transfer_buffer_is_computed_again(start, small):
    pool = {"engine_args": {"cache_transceiver_config": {"max_tokens_in_buffer": 32}}}
    prefill, decode = [
        await start(role, pool=pool if role == small else None) for role in ("prefill", "decode")
    ]
    first, rest = await hand_off(prefill, decode, PROMPT)
    assert first.tokens + rest.tokens == await reference(prefill)
    assert rest.starts[0].transferred_tokens == 0


async def test_a_resumed_stream_can_be_handed_off(prefill, decode):
    tokens = await reference(prefill)
    first = await prefill.run(make_order(PROMPT, tokens[:4], prefill_only=True))
    rest = await decode.run(make_order(PROMPT, tokens[:5], ticket=first.ending.ticket))
    assert first.tokens + rest.tokens == tokens[4:]
    assert rest.starts[0].transferred_tokens == 44


@pytest.mark.parametrize("link", ["up", "broken"])
async def test_a_grammar_holds_across_a_hand_off_even_if_it_fails(prefill, decode, link):
    executor_of(decode).link = link
    whole = await prefill.run(guided_order(PROMPT))
    first = await prefill.run(guided_order(PROMPT, prefill_only=True))
    rest = await decode.run(guided_order(PROMPT, first.tokens, ticket=first.ending.ticket))
    assert first.tokens + rest.tokens == whole.tokens
    assert (len(whole.tokens), rest.ending.reason) == (7, pb.Ending.STOP)


@only_1_2
async def test_workers_on_different_releases_do_not_pair(prefill, decode):
    assert prefill.server.exchange.service.layout.details["tensorrt_llm"] == "1.2.1"
    prefill.server.exchange.service.layout.details["tensorrt_llm"] = "1.3.0"
    _, rest = await hand_off(prefill, decode, PROMPT)
    assert rest.starts[0].transferred_tokens == 0
