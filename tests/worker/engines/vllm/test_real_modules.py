"""What the adapter gives to vLLM's own classes, and takes from them. These tests need no GPU."""

import dataclasses
import inspect
from pathlib import Path

import msgspec
import pytest

from protocol.block_keys import block_keys, root_key
from tests.support.workers import BLOCK_TOKENS, make_order, random_prompt, worker_spec
from tests.worker.engines.vllm.real import NEEDS_VLLM
from worker.engines.adapter_files import AdapterFiles
from worker.engines.vllm.block_index import VllmBlockIndex, library_salt
from worker.engines.vllm.library import VllmLibrary
from worker.engines.vllm.llm_args import connector_args, llm_args
from worker.engines.vllm.reserved_args import RESERVED_ARGS
from worker.engines.vllm.sampling import sampling_args
from worker.settings import SpeculationSettings

pytestmark = NEEDS_VLLM


@pytest.fixture(scope="module")
def library():
    return VllmLibrary.load()


def test_every_argument_that_is_set_or_reserved_is_one_of_vllms(library, word_model):
    pool = {"speculation": SpeculationSettings(method="ngram")}
    spec = worker_spec(word_model, "decode", "vllm", pool=pool, weights="random").engine
    args = llm_args(spec, word_model, [AdapterFiles("a", Path("a"), {}, 8)])
    known = {field.name for field in dataclasses.fields(library.AsyncEngineArgs)}
    assert {*args, *(path.partition(".")[0] for path in RESERVED_ARGS)} <= known


def test_vllm_finds_the_connector_and_has_what_it_overrides(library, word_model):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    from worker.engines.vllm import connector, rank

    spec = worker_spec(word_model, "decode", "vllm")
    config = library.KVTransferConfig(**connector_args(spec.engine, spec.transfer, "127.0.0.1"))
    ours = KVConnectorFactory.get_connector_class(config)
    assert ours is connector.NixlConnector
    for name in (
        "__init__",
        "get_num_new_matched_tokens",
        "build_connector_meta",
        "request_finished_all_groups",
    ):
        signatures = [inspect.signature(getattr(each, name)) for each in (ours, ours.__base__)]
        assert len({len(each.parameters) for each in signatures}) == 1
    private = {n for n in rank.Rank.baton_free_kv.__code__.co_names if n.startswith("_")}
    assert private
    assert all(f"self.{name}:" in inspect.getsource(base_worker) for name in private)


def test_the_model_runner_is_told_where_the_reply_began(library):
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.request import Request

    from worker.engines.vllm.connector import count_reply_as_output

    order = make_order([1, 2, 3], [4, 5], frequency_penalty=1, min_tokens=4, stop_token_ids=[9])
    params = library.SamplingParams(**sampling_args(order, 2, 10, draws_by_position=True))
    request = Request("1", [1, 2, 3, 4, 5], params, None)
    new = NewRequestData.from_request(request, ([0],), request.all_token_ids)
    count_reply_as_output(new)
    assert new.prompt_token_ids == [1, 2, 3]
    assert (new.sampling_params.min_tokens, new.sampling_params.max_tokens) == (4, 12)
    # The scheduler goes on counting from the tokens that it was given.
    assert (len(request.prompt_token_ids), params.min_tokens, params.max_tokens) == (5, 2, 10)


def test_every_sampling_option_is_accepted(library):
    order = make_order(
        [1],
        temperature=0.5,
        top_k=5,
        min_p=0.1,
        seed=2**64 - 1,
        min_tokens=3,
        stop_token_ids=[2],
        logit_bias={3: 1},
        presence_penalty=1,
        top_logprobs=0,
        prompt_logprobs=True,
    )
    params = library.SamplingParams(**sampling_args(order, 0, 5, draws_by_position=True))
    assert (params.min_tokens, params.logprobs, params.prompt_logprobs) == (3, 0, 0)
    with pytest.raises(library.request_errors):
        library.SamplingParams(temperature=-1)


def test_the_events_of_vllms_block_pool_become_our_keys(library):
    from vllm.distributed.kv_events import KVEventBatch
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.request import Request

    tokens = random_prompt(2 * BLOCK_TOKENS + 1)
    order = make_order(tokens, cache_salt="tenant")
    order.adapter = "tuned"
    kv_cache_utils.init_none_hash(sha256)
    request = Request(
        "1",
        tokens,
        library.SamplingParams(),
        None,
        lora_request=library.LoRARequest("tuned", 1, "folder"),
        cache_salt=library_salt(order),
        block_hasher=kv_cache_utils.get_request_block_hasher(BLOCK_TOKENS, sha256),
    )
    pool, index = BlockPool(3, True, BLOCK_TOKENS, True), VllmBlockIndex(BLOCK_TOKENS)
    blocks = pool.get_new_blocks(2)
    pool.cache_full_blocks(request, blocks, 0, 2, BLOCK_TOKENS, 0)
    keys = block_keys(tokens, BLOCK_TOKENS, root_key("tenant", "tuned"))
    for number, is_cached in enumerate((True, False)):
        batch = msgspec.msgpack.encode(KVEventBatch(0.0, pool.take_events()))
        assert index.apply(number, batch) == dict.fromkeys(keys, is_cached)
        pool.free_blocks(blocks)
        blocks = pool.get_new_blocks(2)
