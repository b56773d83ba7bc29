"""Triton kernels against plain PyTorch: on the GPU if there is one, else interpreted."""

import dataclasses
import math
import random

import pytest
import torch

from tests.support.tiny_models import FAMILIES
from tests.worker.engines.builtin.helpers import (
    KERNEL_DEVICE,
    KERNEL_DTYPES,
    error_over_mixed_steps,
    relative_error,
    scattered_tables,
    write_config,
)
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cpu import TorchOps
from worker.engines.builtin.cuda import fused
from worker.engines.builtin.cuda.attention import Tiling
from worker.engines.builtin.cuda.ops import TritonOps
from worker.engines.builtin.cuda.step import Packer, Step
from worker.engines.builtin.forward import forward, sampled_rows
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.rope import rotation_table
from worker.engines.builtin.weight_sources import Checkpoint
from worker.engines.builtin.weights import load_weights
from worker.engines.paged.runner import Chunk

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
H100_SHARED_BYTES = 228 * 1024


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def on_device(tensor):
    return tensor.to(KERNEL_DEVICE, copy=True)


def nan_pool(model, blocks, block_tokens, dtype, device=KERNEL_DEVICE):
    pool = KvPool(model, blocks, block_tokens, dtype, device)
    pool.values.fill_(math.nan)
    return pool


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("width", [72, 4096])
def test_add_norm(dtype, width):
    update, residual = torch.randn(2, 3, width).to(dtype)
    weight = torch.randn(width).to(dtype)
    total = on_device(residual)
    out = fused.add_norm(on_device(update), total, on_device(weight), 0.1)
    assert torch.equal(total.cpu(), update + residual)
    expected = torch.rms_norm(update.double() + residual, [width], weight.double(), 0.1)
    assert relative_error(out, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_silu_mul(dtype):
    gate_up = (4 * torch.randn(3, 2 * 1100)).to(dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    out = fused.silu_mul(on_device(gate_up))
    assert relative_error(out, torch.nn.functional.silu(gate) * up) < TOLERANCE[dtype]


def check_attention(model, block_tokens, dtype, spans, target_parts=8, padded_rows=None):
    """One step of chunks (start, length) in the second layer, over random KV among NaN."""
    ends = [start + length for start, length in spans]
    blocks = sum(end // block_tokens + 2 for end in ends)
    tables = scattered_tables(ends, block_tokens, blocks)
    chunks = [Chunk([0] * n, start, t, None) for (start, n), t in zip(spans, tables, strict=True)]
    plain_pool = nan_pool(model, blocks, block_tokens, torch.float32, torch.device("cpu"))
    for chunk in chunks:
        cached = torch.arange(chunk.start)
        kv = torch.randn(chunk.start, 2, model.kv_heads, model.head_dim).to(dtype).float()
        block = torch.tensor(chunk.blocks)[cached // block_tokens]
        plain_pool.values[block, 1, :, :, cached % block_tokens] = kv
    pool = nan_pool(model, blocks, block_tokens, dtype)
    pool.values.copy_(plain_pool.values)
    rows = sum(length for _, length in spans)
    qkv = torch.randn(padded_rows or rows, model.qkv_size).to(dtype)
    qk_norm = (0.5 + torch.rand(2, model.head_dim)).to(dtype) if model.qk_norm else None
    rotations = rotation_table(model.rope, model.head_dim, max(ends))

    tiling = Tiling.choose(model.head_dim, dtype, H100_SHARED_BYTES)
    packer = Packer(block_tokens, tiling.prefill_rows, target_parts)
    packed, layout = packer.pack(chunks, padded_rows and packer.decode_layout(padded_rows))
    out = TritonOps(model, pool, on_device(rotations), tiling).attend(
        on_device(qkv),
        None if qk_norm is None else on_device(qk_norm),
        1,
        Step.view(on_device(packed), layout),
    )

    plain = TorchOps(model, plain_pool, rotations)
    plain_norm = None if qk_norm is None else qk_norm.float()
    expected = plain.attend(qkv[:rows].float(), plain_norm, 1, plain.plan(chunks))
    assert relative_error(out[:rows], expected) < TOLERANCE[dtype]
    torch.testing.assert_close(
        pool.values.cpu().float(),
        plain_pool.values,
        rtol=TOLERANCE[dtype],
        atol=1e-5,
        equal_nan=True,
    )


@pytest.fixture
def model(tmp_path):
    return Architecture.read(write_config(tmp_path))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_tokens", "window", "qk_norm", "dtype"),
    [
        (4, 1, 128, 32, None, False, KERNEL_DTYPES[-1]),
        (2, 2, 64, 4, None, True, torch.float16),
        (6, 2, 80, 512, None, True, KERNEL_DTYPES[-1]),
        (3, 1, 10, 8, 70, False, torch.float32),
        (1, 1, 256, 16, 5, False, KERNEL_DTYPES[-1]),
    ],
)
def test_attention_in_a_mixed_step(
    model, heads, kv_heads, head_dim, block_tokens, window, qk_norm, dtype
):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "qk_norm": qk_norm}
    model = dataclasses.replace(model, windows=(window, window), **shape)
    spans = [(0, 1), (0, 3), (400, 1), (177, 131), (63, 1), (64, 1), (128, 2)]
    check_attention(model, block_tokens, dtype, spans)


@pytest.mark.parametrize("window", [None, 100])
def test_a_long_context_is_split_and_padding_touches_nothing(model, window):
    model = dataclasses.replace(model, heads=18, kv_heads=1, windows=(window, window))
    spans = [(5, 1), (1500, 1), (200, 1)]
    check_attention(model, 16, torch.float32, spans, target_parts=12, padded_rows=4)


def test_any_decode_step_fits_its_padded_layout():
    rng = random.Random(0)
    packer = Packer(block_tokens=512, tile_rows=128, target_parts=66)
    for _ in range(300):
        starts = [int(2 ** rng.uniform(0, 17)) for _ in range(rng.randint(1, 90))]
        _, layout = packer.pack([Chunk([0], start, [0] * 257, None) for start in starts])
        assert len(starts) <= layout.parts <= packer.decode_layout(len(starts)).parts


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_together_match_transformers(tiny, family):
    folder = tiny(family)
    model = Architecture.read(folder)
    weights = load_weights(model, Checkpoint(folder), torch.float32, KERNEL_DEVICE)
    rotations = on_device(rotation_table(model.rope, model.head_dim, 64))
    tiling = Tiling.choose(model.head_dim, torch.float32, H100_SHARED_BYTES)
    ops = TritonOps(model, nan_pool(model, 16, 4, torch.float32), rotations, tiling)

    def logits(chunks):
        packed, layout = Packer(4, tiling.prefill_rows, 8).pack(chunks)
        step = Step.view(on_device(packed), layout)
        return weights.head(forward(weights, ops, step.tokens, step)[sampled_rows(chunks)])

    assert error_over_mixed_steps(logits, folder, [2, 15], 4, 16, 12) < 1e-4
