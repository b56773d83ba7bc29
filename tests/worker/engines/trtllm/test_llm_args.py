"""The pool's keys, as the library receives them."""

import os
from unittest import mock

import pytest

from protocol import worker_pb2 as pb
from protocol.errors import SetupError
from protocol.layout import layout_mismatch
from tests.support.word_model import save_weightless_model
from tests.support.workers import hand_off, make_order, random_prompt, start_worker, worker_spec
from tests.trtllm_standin.model import greedy_reply
from tests.worker.engines.trtllm.helpers import (
    features_of,
    llm_of,
    only_1_2,
    only_1_3,
    save_adapter,
    save_built_folder,
    save_hybrid_model,
)
from worker.settings import SpeculationSettings

PROMPT = random_prompt(100)


async def test_defaults_suit_the_role(prefill, decode):
    ours, theirs = llm_of(prefill).args, llm_of(decode).args
    assert (ours.disable_overlap_scheduler, theirs.disable_overlap_scheduler) == (True, False)
    assert ours.cuda_graph_config is None
    assert theirs.cuda_graph_config.max_batch_size == theirs.max_batch_size == 16
    assert ours.cache_transceiver_config == theirs.cache_transceiver_config
    assert ours.cache_transceiver_config.backend == "NIXL"


@only_1_3
async def test_usage_reports_are_off(start, monkeypatch):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    await start("decode")
    assert os.environ["TRTLLM_NO_USAGE_STATS"] == "1"


async def test_the_nixl_backend_reaches_the_library_and_keeps_unlike_workers_apart(start):
    with mock.patch.dict(os.environ):
        default = await start("prefill")
        efa = await start("decode", transfer={"backend": "LIBFABRIC"})
        assert os.environ["TRTLLM_NIXL_KVCACHE_BACKEND"] == "LIBFABRIC"
    layouts = [each.server.worker.info.layout for each in (default, efa)]
    assert layout_mismatch(*layouts).startswith("transfer.backend differs")


async def test_ranks_on_gpus_are_told_not_to_cache_their_peers_memory(start):
    with mock.patch.dict(os.environ):
        os.environ.pop("UCX_CUDA_IPC_CACHE", None)
        await start("decode", gpus=1)
        assert os.environ["UCX_CUDA_IPC_CACHE"] == "n"


async def test_pools_with_unequal_parallelism_hand_off(connect, line, tmp_path):
    model = save_weightless_model(tmp_path, num_local_experts=8)
    wide = {"tensor_parallel": 4, "pipeline_parallel": 2, "expert_parallel": 2}
    prefill = await connect(worker_spec(model, "prefill", "trtllm", pool=wide))
    decode = await connect(worker_spec(model, "decode", "trtllm"))
    _, rest = await hand_off(prefill, decode, PROMPT)
    assert rest.starts[0].transferred_tokens == len(PROMPT)
    args = llm_of(prefill).args
    assert (args.tensor_parallel_size, args.pipeline_parallel_size) == (4, 2)
    assert (args.moe_expert_parallel_size, args.moe_tensor_parallel_size) == (2, 2)


async def test_engine_args_add_to_a_section_without_replacing_it(start):
    engine_args = {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}, "trust_remote_code": True}
    pool = {"kv_dtype": "fp8", "host_kv_cache_gib": 0.5, "engine_args": engine_args}
    args = llm_of(await start("decode", pool=pool, weights="random")).args
    kv = args.kv_cache_config
    assert (kv.free_gpu_memory_fraction, kv.dtype, kv.host_cache_size) == (0.5, "fp8", 1 << 29)
    assert (args.trust_remote_code, args.load_format) == (True, "dummy")


async def test_without_chunked_prefill_a_whole_prompt_fits_a_step(start):
    decode = await start("decode", pool={"chunked_prefill": False})
    assert len((await decode.run(make_order(PROMPT))).tokens) == 12


@pytest.mark.parametrize("method", ["ngram", "eagle3", "mtp", "draft"])
async def test_speculation_gives_the_same_tokens(start, decode, word_model, line, method):
    model = str(word_model) if method in ("eagle3", "draft") else None
    speculation = SpeculationSettings(method, draft_tokens=4, model=model)
    worker = await start("decode", pool={"speculation": speculation})
    assert llm_of(worker).args.speculative_config.max_draft_len == 4
    tokens = (await decode.run(make_order(PROMPT))).tokens
    assert (await worker.run(make_order(PROMPT))).tokens == tokens
    assert (pb.FEATURE_LOGPROBS in features_of(worker)) == (method == "ngram")
    sampled = await worker.run(make_order(PROMPT, temperature=1.0))
    greedy_only = line == "1.2" and method in ("eagle3", "mtp")
    assert sampled.ending.reason == (pb.Ending.REJECTED if greedy_only else pb.Ending.LENGTH)


async def test_ngram_drafts_from_a_requests_own_text_alone(start):
    decode = await start("decode", pool={"speculation": SpeculationSettings("ngram")})
    assert llm_of(decode).args.speculative_config.is_public_pool is False


async def test_a_draft_model_keeps_the_overlap_scheduler_where_it_can(start, word_model, line):
    speculation = SpeculationSettings("draft", model=str(word_model))
    decode = await start("decode", pool={"speculation": speculation})
    assert llm_of(decode).args.disable_overlap_scheduler == (line == "1.2")


async def test_only_the_cpp_transceiver_is_given_a_buffer_size(decode, line):
    buffer_tokens = llm_of(decode).args.cache_transceiver_config.max_tokens_in_buffer
    assert buffer_tokens == (4096 if line == "1.2" else None)


@only_1_3
@pytest.mark.parametrize(("kv_cache_tokens", "size_bytes"), [(None, 16 << 30), (8192, 8192 * 256)])
async def test_the_library_never_sizes_its_host_tier_itself(start, kv_cache_tokens, size_bytes):
    decode = await start("decode", pool={"kv_cache_tokens": kv_cache_tokens})
    assert llm_of(decode).args.kv_cache_config.host_cache_size == size_bytes


async def test_partial_reuse_is_off_only_where_it_can_crash_a_sender(prefill, decode, line):
    reuse = [llm_of(each).args.kv_cache_config.enable_partial_reuse for each in (prefill, decode)]
    assert reuse == [line == "1.3", True]


async def test_a_hybrid_model_starts_and_is_split_only_where_its_state_moves(start, tmp_path, line):
    model = save_hybrid_model(tmp_path)
    prefill, decode = await start("prefill", model), await start("decode", model)
    first, rest = await hand_off(prefill, decode, PROMPT)
    assert first.tokens + rest.tokens == greedy_reply(PROMPT, 12)
    assert bool(rest.starts[0].transferred_tokens) == (line == "1.3")
    layouts = [each.server.worker.info.layout for each in (prefill, decode)]
    assert bool(layout_mismatch(*layouts)) == (line == "1.2")
    assert decode.server.worker.info.total_blocks == 8192 // 16


async def test_a_block_size_that_the_library_overrides_is_refused(start, tmp_path):
    model = save_weightless_model(tmp_path, kv_lora_rank=32)
    with pytest.raises(SetupError, match="set block_tokens to 64"):
        await start("decode", model)
    await start("decode", model, block_tokens=64)


async def test_a_failure_inside_a_rank_is_named(start, tmp_path):
    model = save_weightless_model(tmp_path, architectures=["UnknownForCausalLM"])
    with pytest.raises(SetupError, match="did not start: Unknown architecture"):
        await start("decode", model)


async def test_an_adapter_that_does_not_load_stops_the_start(start, tmp_path):
    adapters = {"sql": save_adapter(tmp_path / "sql")}
    (tmp_path / "sql" / "corrupt").touch()
    with pytest.raises(SetupError, match=r"adapters\.sql does not load: .* cannot be read"):
        await start("decode", pool={"adapters": adapters})


@only_1_2
async def test_a_built_folder_serves_and_reports_its_stop_token(start, tmp_path):
    pool = {"engine_dir": save_built_folder(tmp_path / "built")}
    prefill, decode = await start("prefill", pool=pool), await start("decode", pool=pool)
    first, rest = await hand_off(prefill, decode, PROMPT)
    tokens = first.tokens + rest.tokens
    assert rest.starts[0].transferred_tokens == len(PROMPT)
    stopped = await decode.run(make_order(PROMPT, stop_token_ids=[tokens[4]]))
    assert stopped.tokens == tokens[: tokens.index(tokens[4]) + 1]
    assert stopped.ending.reason == pb.Ending.STOP


@only_1_3
async def test_a_built_folder_is_refused_by_a_release_that_cannot_load_it(spec_for, tmp_path):
    pool = {"engine_dir": save_built_folder(tmp_path / "built")}
    with pytest.raises(SetupError, match=r"engine_dir: .* no longer loads"):
        await start_worker(spec_for("decode", pool=pool))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": {"engine_args": {"no_such_key": 1}}}, "no_such_key"),
        ({"pool": {"engine_args": {"kv_cache_config": {"no_such_key": 1}}}}, "no_such_key"),
        ({"pool": {"adapters": {"sql": "/no/such/folder"}}}, "adapters.sql"),
        ({"transfer": {"transport": "grpc"}}, "transfer.transport"),
    ],
)
async def test_a_worker_that_cannot_start_names_the_key_in_one_line(spec_for, options, message):
    with pytest.raises(SetupError, match=message) as error:
        await start_worker(spec_for("decode", **options))
    assert "\n" not in str(error.value)


@only_1_3
async def test_an_adapter_of_other_layers_is_refused(spec_for, tmp_path):
    adapters = {"sql": save_adapter(tmp_path / "sql", target_modules=["lm_head"])}
    with pytest.raises(SetupError, match=r"adapters\.sql changes lm_head"):
        await start_worker(spec_for("decode", pool={"adapters": adapters}))
