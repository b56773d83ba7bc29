import asyncio
import sys
import threading
from unittest import mock

import pytest

from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from protocol.errors import SetupError
from tests.support.waiting import eventually
from tests.support.workers import BLOCK_TOKENS, make_order, random_prompt, start_worker, worker_spec
from tests.worker.engines.trtllm.helpers import executor_of, llm_of, only_1_3, save_adapter
from worker.engines.external import engine
from worker.settings import Batching

PROMPT = random_prompt(3 * BLOCK_TOKENS + 5)


def keys_of(prompt, salt="", adapter=""):
    return set(block_keys(prompt, BLOCK_TOKENS, root_key(salt, adapter)))


async def test_the_librarys_counts_of_drafts_are_added_up(start):
    decode = await start("decode")
    for drafts in (None, *[{"numDraftTokens": 6, "numAcceptedTokens": 4}] * 2):
        executor_of(decode).stats.append({"specDecodingStats": drafts})
    await eventually(lambda: decode.load.drafted_tokens == 12)
    assert decode.load.accepted_draft_tokens == 8


async def test_load_follows_the_queue_and_the_librarys_blocks(start):
    decode = await start("decode", pool={"host_kv_cache_gib": 1})
    assert decode.server.engine._total_blocks == 8192 // BLOCK_TOKENS
    executor_of(decode).paused = True
    running = decode.start(make_order(PROMPT, max_tokens=4000 - len(PROMPT)))
    await eventually(lambda: decode.load.active_requests)
    assert (decode.load.queued_tokens, decode.load.wanted_blocks) == (len(PROMPT), 4)
    executor_of(decode).paused = False
    await eventually(lambda: running.tokens and decode.load.used_blocks)
    assert (decode.load.used_blocks, decode.load.queued_tokens) == (250, 0)
    decode.send(pb.Command(cancel=running.order_id))
    await decode.wait_until_idle()
    await eventually(lambda: not executor_of(decode).requests)
    assert executor_of(decode).history[-1].aborted
    assert decode.load.computed_prompt_tokens == len(PROMPT)


async def test_load_is_a_share_of_all_the_pools_of_a_model_with_several_windows(decode):
    executor_of(decode).other_pools_blocks = 512
    await decode.run(make_order(PROMPT, max_tokens=2))
    running = decode.start(make_order(PROMPT, max_tokens=4000 - len(PROMPT)))
    await eventually(lambda: running.tokens and abs(decode.load.used_blocks - 250) < 5)


@only_1_3
async def test_waiting_orders_start_by_priority(start):
    decode = await start("decode", batching=Batching(step_tokens=64, max_sequences=1))
    executor = executor_of(decode)
    executor.paused = True
    priorities, outcomes = [0, -(1 << 30), 1, 1 << 30, -1], []
    for priority in priorities:
        order = make_order(PROMPT, max_tokens=2)
        order.priority = priority
        outcomes.append(decode.start(order))
    await eventually(lambda: len(executor.requests) == len(priorities))
    started = dict(zip(priorities, executor.requests, strict=True))
    executor.paused = False
    await eventually(lambda: all(each.ending for each in outcomes))
    assert sorted(started, key=lambda each: started[each].scheduled_s) == sorted(priorities)[::-1]


@pytest.mark.parametrize("error", [TypeError, NotImplementedError])
async def test_an_error_at_submission_fails_only_its_request(decode, monkeypatch, error):
    monkeypatch.setattr(llm_of(decode), "_check", mock.Mock(side_effect=error("not this")))
    assert (await decode.run(make_order(PROMPT))).ending.reason == pb.Ending.REJECTED
    decode.server.engine.check_health()


async def test_the_context_is_no_longer_than_the_pool(start):
    decode = await start("decode", pool={"kv_cache_tokens": 64})
    assert (await decode.run(make_order(PROMPT))).ending.reason == pb.Ending.REJECTED


async def test_a_cancel_takes_back_tokens_that_have_not_gone_out(decode):
    reports = []
    report_buffer = decode.server.engine._report_buffer
    report_buffer._send = reports.append
    report_buffer.report().tokens += [(1, 5, None), (2, 6, None)]
    decode.server.engine.cancel(1)
    await eventually(lambda: reports)
    assert reports[0].tokens == [(2, 6, None)]


async def test_events_that_come_long_after_the_last_request_are_read(decode):
    await decode.run(make_order(PROMPT, max_tokens=100))
    await eventually(lambda: decode.cached_keys >= keys_of(PROMPT))
    with executor_of(decode).lock:
        executor_of(decode).cache.evict(used_blocks=1 << 20)
    await eventually(lambda: not decode.cached_keys)


async def test_dropped_events_leave_no_key_of_an_evicted_block(decode):
    await decode.run(make_order(PROMPT))
    await eventually(lambda: decode.cached_keys >= keys_of(PROMPT))
    executor = executor_of(decode)
    with executor.lock:
        executor.cache.evict(used_blocks=1 << 20)
        executor.cache.events.clear()
    other = random_prompt(40)
    await decode.run(make_order(other))
    await eventually(lambda: decode.cached_keys >= keys_of(other))
    assert not decode.cached_keys & keys_of(PROMPT)


async def test_adapters_change_the_reply_and_have_caches_of_their_own(start, tmp_path):
    adapters = {"sql": save_adapter(tmp_path / "sql"), "law": save_adapter(tmp_path / "law", r=32)}
    decode = await start("decode", pool={"adapters": adapters})
    replies = set()
    for adapter in ("", *decode.server.worker.adapter_ids):
        order = make_order(PROMPT, cache_salt="long" * 100)
        order.adapter = adapter
        outcome = await decode.run(order)
        keys = keys_of(PROMPT, order.cache_salt, adapter)
        await eventually(lambda keys=keys: decode.cached_keys >= keys)
        assert outcome.starts[0].cached_tokens == 0
        replies.add(tuple(outcome.tokens))
    assert len(replies) == 3
    assert decode.frames[0].hello.adapters == ["sql", "law"]
    lora = llm_of(decode).args.lora_config
    assert (lora.max_lora_rank, lora.lora_target_modules) == (32, ["attn_q", "attn_v"])


async def test_a_dead_rank_fails_every_order_and_the_health_check(decode):
    running = decode.start(make_order(PROMPT, max_tokens=4000))
    await eventually(lambda: running.tokens)
    executor_of(decode).crash(RuntimeError("CUDA error"))
    await eventually(lambda: running.ending)
    later = await decode.run(make_order(PROMPT))
    assert running.ending.reason == later.ending.reason == pb.Ending.FAILED
    with pytest.raises(RuntimeError, match="TensorRT-LLM failed"):
        decode.server.engine.check_health()


@only_1_3
async def test_a_rank_too_busy_to_give_statistics_is_not_dead(decode, caplog):
    executor_of(decode).paused = True
    await eventually(lambda: "did not answer" in caplog.text)
    decode.server.engine.check_health()


async def test_silence_is_a_failure_only_while_orders_wait(decode, monkeypatch):
    monkeypatch.setattr(engine, "STALL_TIMEOUT_S", 0)
    decode.server.engine.check_health()
    executor_of(decode).paused = True
    stuck = decode.start(make_order(PROMPT))
    await eventually(lambda: decode.load.active_requests)
    with pytest.raises(RuntimeError, match="no output"):
        decode.server.engine.check_health()
    await eventually(lambda: stuck.ending)


async def test_close_shuts_the_library_down_once(decode):
    executor = executor_of(decode)
    for _ in range(2):
        await decode.server.engine.close()
    assert executor.is_shutdown()


@only_1_3
async def test_close_returns_although_the_library_hangs(decode, monkeypatch, caplog):
    released, shutdown = threading.Event(), llm_of(decode).shutdown
    monkeypatch.setattr(llm_of(decode), "shutdown", lambda: released.wait() and shutdown())
    monkeypatch.setattr(engine, "SHUTDOWN_TIMEOUT_S", 0.01)
    await asyncio.wait_for(decode.server.engine.close(), 60)
    released.set()
    assert "did not shut down" in caplog.text


async def test_without_the_library_a_worker_says_how_to_install_it(word_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    with pytest.raises(SetupError, match=r"pip install 'baton-serve\[trtllm\]'"):
        await start_worker(worker_spec(word_model, "decode", engine="trtllm"))
