"""The adapter's own logic: leases, failures, statistics, and what it asks of vLLM."""

import asyncio
from types import SimpleNamespace as Fields
from unittest.mock import AsyncMock

import pytest

from kvtransfer.errors import TransferError
from kvtransfer.peer import GrpcPeer
from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.layout import layout_mismatch
from tests.support.waiting import eventually
from tests.support.workers import hand_off, make_order, random_prompt
from tests.worker.engines.trtllm.helpers import save_adapter
from tests.worker.engines.vllm import recording
from tests.worker.engines.vllm.fake import FakeLlm, llm_of
from worker.engines.adapter_files import AdapterFiles
from worker.engines.vllm.llm_args import llm_args
from worker.settings import SpeculationSettings

PROMPT = random_prompt(40)


async def start_reading(prefill, decode):
    """A hand-off whose copy has begun, and does not finish until the test lets it."""
    llm_of(decode).may_read.clear()
    first = await prefill.run(make_order(PROMPT, prefill_only=True))
    rest = decode.start(make_order(PROMPT, first.tokens, ticket=first.ending.ticket))
    await eventually(lambda: llm_of(decode).running)
    return first, rest


async def test_a_session_recorded_on_the_real_library(
    connect, spec_for, install, tmp_path, monkeypatch
):
    # The recording's block hashes hold the adapter's id, but its weights are not kept.
    monkeypatch.setattr(AdapterFiles, "id", recording.ADAPTER)
    install(recording.ReplayingLlm)
    pool = {"adapters": {recording.ADAPTER: save_adapter(tmp_path / "adapter")}}
    await recording.play(*[await connect(spec_for(r, pool=pool)) for r in ("prefill", "decode")])


async def test_blocks_are_freed_when_a_ticket_is_released_or_never_made(prefill):
    first = await prefill.run(make_order(PROMPT, prefill_only=True))
    await prefill.run(make_order(PROMPT, prefill_only=True, stop_token_ids=first.tokens))
    await eventually(lambda: len(llm_of(prefill).held) == 1)
    prefill.send(pb.Command(release=first.order_id))
    await eventually(lambda: not llm_of(prefill).held)


async def test_a_router_cannot_free_blocks_that_are_being_read(prefill, decode):
    first, rest = await start_reading(prefill, decode)
    prefill.send(pb.Command(cancel=first.order_id))
    await prefill.run(make_order(PROMPT))
    assert llm_of(prefill).held
    decode.send(pb.Command(cancel=rest.order_id))
    await eventually(lambda: not llm_of(prefill).held and not llm_of(decode).running)


@pytest.mark.parametrize("fault", ["the read fails", "the lease ends", "the read times out"])
async def test_kv_that_cannot_be_trusted_is_computed_again(connect, spec_for, prefill, fault):
    timeout_s = 0.2 if fault == "the read times out" else 30
    decode = await connect(spec_for("decode", transfer={"timeout_s": timeout_s}))
    first, rest = await start_reading(prefill, decode)
    if fault == "the read fails":
        llm_of(prefill).held.clear()
    elif fault == "the lease ends":
        # The fake's blocks stay readable, as reused blocks would.
        next(iter(prefill.server.exchange.leases._leases.values())).on_end = lambda: None
        prefill.server.exchange.leases._leases.clear()
    if fault != "the read times out":
        llm_of(decode).may_read.set()
    await eventually(lambda: rest.ending)
    assert rest.starts[0].transfer_failed
    # What was read under a lease that had ended is no longer in the cache.
    assert (rest.starts[0].transferred_tokens, rest.starts[0].cached_tokens) == (0, 0)
    assert first.tokens + rest.tokens == (await decode.run(make_order(PROMPT))).tokens


@pytest.mark.parametrize("has_expired", [False, True])
async def test_with_the_holder_out_of_reach_kv_is_trusted_only_within_the_lease(
    connect, spec_for, prefill, monkeypatch, has_expired
):
    for call in ("renew", "release"):
        monkeypatch.setattr(GrpcPeer, call, AsyncMock(side_effect=TransferError("no answer")))
    lease_s = 0.05 if has_expired else 60
    decode = await connect(spec_for("decode", transfer={"lease_s": lease_s}))
    _, rest = await start_reading(prefill, decode)
    await asyncio.sleep(0.1)
    llm_of(decode).may_read.set()
    await eventually(lambda: rest.ending)
    assert rest.starts[0].transfer_failed == has_expired


async def test_a_lease_is_given_back_after_a_renewal_has_failed(
    connect, spec_for, prefill, monkeypatch
):
    renew = AsyncMock(side_effect=TransferError("no answer"))
    monkeypatch.setattr(GrpcPeer, "renew", renew)
    # Only the reader's lease_s is short, so it renews often and the holder's lease does not expire.
    decode = await connect(spec_for("decode", transfer={"lease_s": 0.05}))
    _, rest = await start_reading(prefill, decode)
    await eventually(lambda: renew.await_count)
    decode.send(pb.Command(cancel=rest.order_id))
    await eventually(lambda: not llm_of(prefill).held)


async def test_a_panic_inside_the_library_stops_the_start(connect, spec_for, install):
    class PanicException(BaseException):
        """What a library written in Rust raises, such as the tokeniser."""

    class PanickingLlm(FakeLlm):
        def __init__(self, *_, **__):
            raise PanicException("index out of bounds")

    install(PanickingLlm)
    async with asyncio.timeout(10):
        with pytest.raises(RuntimeError, match="index out of bounds"):
            await connect(spec_for("decode"))


@pytest.mark.parametrize(
    ("kv_cache_tokens", "remedy"),
    [
        (256, r"kv_cache_tokens \(256\) is less than max_context_tokens \(512\)"),
        (512, "the worker's log has the cause$"),
        (None, r"the worker's log has the cause.* lower max_context_tokens \(512\)"),
    ],
)
async def test_a_core_that_does_not_start_is_explained(
    connect, spec_for, install, kv_cache_tokens, remedy
):
    class FailingLlm(FakeLlm):
        def __init__(self, *_, **__):
            raise RuntimeError("Engine core initialization failed. See root cause above.")

    install(FailingLlm)
    pool = {"kv_cache_tokens": kv_cache_tokens}
    with pytest.raises(SetupError, match=remedy):
        await connect(spec_for("decode", pool=pool, max_context_tokens=512))


async def test_the_decode_request_goes_on_from_the_first_token(prefill, decode):
    first, _ = await hand_off(prefill, decode, PROMPT, stop_token_ids=[511], min_tokens=4)
    request = llm_of(decode).requests[-1]
    assert request.tokens == PROMPT + first.tokens
    assert (request.params.max_tokens, request.params.min_tokens) == (11, 3)


async def test_too_many_biases_never_reach_the_core(decode):
    decode.server.worker.info.__dict__["vocab_size"] = 2000
    refused = await decode.run(make_order(PROMPT, logit_bias=dict.fromkeys(range(1025), 1)))
    assert refused.ending.reason == pb.Ending.REJECTED
    assert "at most 1024" in refused.ending.detail


async def test_a_dead_core_fails_the_health_check_of_an_idle_worker(decode):
    llm = llm_of(decode)
    llm.errored = True
    await eventually(lambda: decode.load.state == pb.Load.STUCK)
    with pytest.raises(RuntimeError, match="core process has exited"):
        decode.server.engine.check_health()
    await decode.server.engine.close()
    assert llm.is_shut_down


async def test_statistics_reach_the_load(decode):
    scheduler = Fields(
        kv_cache_usage=0.25,
        spec_decoding_stats=Fields(num_draft_tokens=6, num_accepted_tokens=4),
        kv_connector_stats={"transfer_duration": [0.5], "bytes_transferred": [1000]},
    )
    llm_of(decode).stats.record(scheduler, Fields(num_preempted_reqs=2), engine_idx=0)
    load = decode.load
    assert (load.used_blocks, load.preemptions, load.received_bytes) == (128, 2, 1000)
    assert (load.drafted_tokens, load.accepted_draft_tokens) == (6, 4)


async def test_a_pools_keys_become_vllms_arguments(connect, spec_for):
    pool = {
        "tensor_parallel": 2,
        "kv_dtype": "fp8",
        "speculation": SpeculationSettings(method="ngram", draft_tokens=5),
        "engine_args": {"kv_transfer_config": {"kv_connector_extra_config": {"num_threads": 8}}},
    }
    worker = await connect(spec_for("decode", pool=pool, quantization="fp8"))
    args = llm_of(worker).args
    assert (args.tensor_parallel_size, args.kv_cache_dtype, args.quantization) == (2, "fp8", "fp8")
    assert args.speculative_config["num_speculative_tokens"] == 5
    assert {"num_threads", "backends"} <= args.kv_transfer_config.kv_connector_extra_config.keys()
    assert args.kv_events_config.endpoint.startswith("ipc://")
    assert args.disable_hybrid_kv_cache_manager
    assert pb.FEATURE_LOGIT_BIAS not in worker.server.worker.info.features


async def test_workers_that_cannot_transfer_kv_are_never_paired(connect, spec_for):
    pool = {"engine_args": {"disable_hybrid_kv_cache_manager": False}}
    workers = [await connect(spec_for(role, pool=pool)) for role in ("prefill", "decode")]
    assert "transfers no KV" in layout_mismatch(*(w.server.worker.info.layout for w in workers))
    assert not hasattr(llm_of(workers[0]).args, "kv_transfer_config")


async def test_with_enable_lora_a_running_worker_takes_an_adapter(connect, spec_for, tmp_path):
    pool = {"enable_lora": True, "max_adapter_rank": 12, "max_loaded_adapters": 2}
    worker = await connect(spec_for("decode", pool=pool))
    args, added = llm_of(worker).args, AsyncMock(side_effect=[RuntimeError("bad shape"), True])
    assert (args.enable_lora, args.max_lora_rank, args.max_loras) == (True, 16, 2)
    llm_of(worker).add_lora = added
    sources = {"sql": save_adapter(tmp_path / "sql", r=8)}
    with pytest.raises(SetupError, match=r"adapters\.sql does not load: .*bad shape"):
        await worker.server.adapters.update(sources)
    assert not worker.server.worker.hello.adapters
    await worker.server.adapters.update(sources)
    await eventually(lambda: any(each.hello.adapters == ["sql"] for each in worker.frames))
    assert [added.call_args.args[0].name] == worker.server.worker.hello.adapter_ids


async def test_a_refused_adapter_never_stands_in_for_another(connect, spec_for, tmp_path):
    worker = await connect(spec_for("decode", pool={"enable_lora": True}))
    broken = {"misshapen": save_adapter(tmp_path / "misshapen")}
    # A worker tries a refused change again by itself.
    for _ in range(2):
        with pytest.raises(SetupError, match="bad shape"):
            await worker.server.adapters.update(broken)
    await worker.server.adapters.update({"sql": save_adapter(tmp_path / "sql")})
    order = make_order(PROMPT)
    order.adapter = "sql"
    await worker.run(order)
    asked = llm_of(worker).requests[-1].lora_request
    assert llm_of(worker).adapters == {asked.number: asked.name}


def test_gpu_memory_utilization_is_passed_on(spec_for, word_model):
    pool = {"gpu_memory_utilization": 0.8, "kv_cache_tokens": None}
    engine = spec_for("decode", pool=pool).engine
    assert llm_args(engine, word_model, [])["gpu_memory_utilization"] == 0.8


async def test_pools_that_engine_args_quantise_differently_do_not_pair(spec_for, connect):
    plain = await connect(spec_for("prefill"))
    quantised = await connect(spec_for("decode", pool={"engine_args": {"quantization": "awq"}}))
    layouts = [each.server.worker.info.layout for each in (plain, quantised)]
    assert "engine_args.quantization" in layout_mismatch(*layouts)
