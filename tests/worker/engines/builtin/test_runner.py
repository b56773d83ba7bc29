"""The runner against transformers, on the CPU and, where there is one, on the GPU."""

import math
import random

import pytest
import torch

from protocol.worker_pb2 import Sampling
from tests.support.tiny_models import (
    FAMILIES,
    reference_logits,
    reference_tokens,
    save_tiny_model,
)
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    ON_GPU,
    error_over_mixed_steps,
    generate,
    make_spec,
    one_line_error,
    relative_error,
    scattered_tables,
)
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk

PROMPT = random.Random(0).choices(range(512), k=37)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.fixture(params=[0, 1] if ON_GPU else [0], ids=lambda gpus: "gpu" if gpus else "cpu")
def start(request):
    def start(folder, **fields):
        runner = BuiltinRunner(make_spec(folder, gpus=request.param, dtype="float32", **fields))
        runner.memory.values.fill_(math.nan)
        if request.param:
            torch.cuda.synchronize()
        return runner

    return start


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *[(family, {}) for family in FAMILIES],
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.3}}),
        ("llama", {"rope_scaling": YARN | {"beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 6}),
    ],
)
def test_logits_match_transformers(tmp_path, start, family, overrides):
    runner = start(save_tiny_model(tmp_path, family, **overrides))
    lengths = [1, 4, 5, 40, 47, 300]
    assert error_over_mixed_steps(runner.logits, tmp_path, lengths, 4, 512, 30) < 1e-4


@pytest.mark.parametrize("block_tokens", [32, 512])
def test_any_block_size(tiny, start, block_tokens):
    folder = tiny("llama")
    runner = start(folder, block_tokens=block_tokens)
    blocks = runner.memory.total_blocks
    assert blocks == 2048 // block_tokens
    assert error_over_mixed_steps(runner.logits, folder, [33, 600], block_tokens, blocks, 90) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_match_transformers(tiny, start, family):
    prompts = [PROMPT[:length] for length in (1, 3, 4, 5, 37)]
    outputs = generate(start(tiny(family)).run, prompts, scattered_tables([60] * 5, 4, 512), 20)
    assert outputs == [reference_tokens(tiny(family), prompt, 20) for prompt in prompts]
    assert len({token for output in outputs for token in output}) > 40


@pytest.mark.parametrize("draws", [(), (1,), (0, 2)])
def test_rows_that_draw_nothing_still_leave_their_kv_in_a_step_with_no_graph(tiny, start, draws):
    folder = tiny("llama")
    runner = start(folder)
    prompts = [random.Random(seed).choices(range(512), k=250) for seed in range(3)]
    tables = scattered_tables([250] * 3, 4, 512)
    first = [Chunk(prompts[n][:-1], 0, tables[n], GREEDY if n in draws else None) for n in range(3)]
    last = [Chunk(prompts[n][-1:], 249, tables[n], GREEDY) for n in range(3)]
    references = [reference_logits(folder, prompt) for prompt in prompts]
    expected = [references[n][-2] for n in draws] + [each[-1] for each in references]
    actual = torch.cat([runner.logits(first), runner.logits(last)])
    assert relative_error(actual, torch.stack(expected)) < 1e-4


def test_a_step_writes_its_own_positions_only(tiny, start):
    runner = start(tiny("llama"))
    assert runner.run([Chunk(PROMPT[:6], 0, [9, 3, 7], None)]).tokens == []
    decodes = [
        Chunk([5], 6, [9, 3, 7], GREEDY),
        Chunk([5], 0, [20], None),
        Chunk([6], 0, [1], None),
    ]
    assert len(runner.run(decodes).tokens) == 1
    written = ~runner.memory.values.isnan().transpose(1, 4).flatten(2).all(2)
    slots = {(9, 0), (9, 1), (9, 2), (9, 3), (3, 0), (3, 1), (3, 2), (20, 0), (1, 0)}
    assert {tuple(slot) for slot in written.nonzero().tolist()} == slots


def test_a_seeded_stream_continues_on_a_runner_that_received_its_blocks(tiny, start):
    sampling = Sampling(temperature=0.9, top_p=0.9, seed=2**64 - 1)
    first, second = start(tiny("qwen3")), start(tiny("qwen3"))
    here, there = scattered_tables([50, 50], 4, 512)
    [tokens] = generate(first.run, [PROMPT], [here], 8, sampling)
    for source, target in zip(here, there, strict=True):
        second.memory.write(target, first.memory.read(source))
    for index, token in enumerate(tokens[:-1]):
        chunk = Chunk([token], len(PROMPT) + index, there, sampling)
        assert second.run([chunk]).tokens == [tokens[index + 1]]
    assert tokens != reference_tokens(tiny("qwen3"), PROMPT, 8)


def test_blocks_are_contiguous_and_bounded(tiny, start):
    memory = start(tiny("llama")).memory
    assert memory.block_bytes == 4 * 128 * 4
    assert memory.values[7].is_contiguous()
    assert memory.values[7].data_ptr() == memory.address + 7 * memory.block_bytes
    with pytest.raises(ValueError, match="bytes"):
        memory.write(0, b"short")
    for block in (-1, memory.total_blocks):
        with pytest.raises(IndexError):
            memory.read(block)


def test_bfloat16_on_the_cpu(tiny):
    runner = BuiltinRunner(make_spec(tiny("qwen3"), dtype="bfloat16"))
    assert runner.precision.kv_dtype == "bfloat16"
    assert error_over_mixed_steps(runner.logits, tiny("qwen3"), [9, 40], 4, 512, 16) < 0.05


def test_a_pool_larger_than_memory_is_refused(tiny, start):
    with one_line_error("kv_cache_tokens"):
        start(tiny("llama"), kv_cache_tokens=10**12)


@pytest.mark.parametrize("gpus", [2] if ON_GPU else [1, 2])
def test_gpus_that_cannot_be_used_are_refused(tiny, gpus):
    with one_line_error("GPU"):
        BuiltinRunner(make_spec(tiny("llama"), gpus=gpus))
