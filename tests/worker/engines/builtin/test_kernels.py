"""Triton kernels against plain PyTorch: on the GPU if there is one, else interpreted."""

import dataclasses

import pytest
import torch

from tests.support.tiny_models import FAMILIES
from tests.support.workers import random_prompt
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    KERNEL_DEVICE,
    KERNEL_DTYPES,
    ON_GPU,
    error_over_mixed_steps,
    make_spec,
    relative_error,
    scattered_tables,
    write_config,
)
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cpu import TorchOps
from worker.engines.builtin.cuda import fused
from worker.engines.builtin.cuda.experts import GroupedMlp
from worker.engines.builtin.cuda.gated_matmul import gated_matmul
from worker.engines.builtin.cuda.ops import TritonOps
from worker.engines.builtin.cuda.small_matmul import choose_tiling, is_tuned_for, small_matmul
from worker.engines.builtin.cuda.step import Step
from worker.engines.builtin.cuda.tiling import Tiling
from worker.engines.builtin.forward import Network, sampled_rows
from worker.engines.builtin.kv_pool import KvPool
from worker.engines.builtin.linear import FP8, Scaled, quantize
from worker.engines.builtin.rope import rotation_table
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weight_sources import Checkpoint
from worker.engines.builtin.weights import load_weights
from worker.engines.paged.runner import Chunk

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
# FP8 itself is 0.026 off, so this tells its values from the unquantised ones.
FP8_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 2e-2}
H100_SHARED_BYTES = 228 * 1024


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def on_device(tensor):
    return tensor.to(KERNEL_DEVICE, copy=True)


def nan_pool(model, blocks, block_tokens, dtype, device=KERNEL_DEVICE):
    pool = KvPool(model, blocks, block_tokens, dtype, device)
    pool.bytes.fill_(0xFF)  # NaN in every type.
    return pool


def product_result(rows, width, dtype, fp8, spread=1):
    """What a kernel is given, and what that stands for."""
    scales = [0.5 + torch.rand(count) for count in (rows, width)] if fp8 else []
    result = Scaled((spread * torch.randn(rows, width)).to(dtype), *scales)
    return Scaled(*map(on_device, result[: 1 + len(scales)])), result.plain(torch.float32).float()


def assert_close(out, expected, dtype, fp8):
    """In FP8 a value on the edge may round the other way, but few of them are."""
    assert (out.values.dtype == FP8) == fp8
    if not fp8:
        assert relative_error(out.values, expected) < TOLERANCE[dtype]
        return
    emulated = quantize(expected)
    assert relative_error(out.row_scales, emulated.row_scales) < TOLERANCE[dtype]
    error = relative_error(out.plain(torch.float32), emulated.plain(torch.float32))
    assert error < FP8_TOLERANCE[dtype]


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("width", [72, 4096])
def test_add_norm(dtype, width, fp8):
    update, plain_update = product_result(3, width, dtype, fp8)
    residual, weight = torch.randn(3, width).to(dtype), torch.randn(width).to(dtype)
    total = on_device(residual)
    out = fused.add_norm(update, total, on_device(weight), 0.1, fp8)
    assert relative_error(total, plain_update + residual) < TOLERANCE[dtype]
    assert fp8 or torch.equal(total.cpu(), plain_update.to(dtype) + residual)
    expected = torch.rms_norm(total.cpu().double(), [width], weight.double(), 0.1)
    assert_close(out, expected, dtype, fp8)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_silu_mul(dtype, fp8):
    gate_up, plain = product_result(3, 2 * 4200, dtype, fp8, spread=4)
    gate, up = plain.double().chunk(2, dim=1)
    assert_close(fused.silu_mul(gate_up, fp8), torch.nn.functional.silu(gate) * up, dtype, fp8)


def test_quantize_takes_zeros_and_the_largest_values():
    rows = torch.randn(3, 100) * torch.tensor([[0], [1e-4], [1e30]])
    out = fused.quantize(on_device(rows)).plain(torch.float32).cpu()
    torch.testing.assert_close(out, quantize(rows).plain(torch.float32))


def check_attention(model, block_tokens, dtype, spans, **options):
    """One step of chunks (start, length), each in blocks of its own.

    A chunk that starts where the one before it ends is of the same sequence, as a draft is.
    """
    ends = [start + length for start, length in spans]
    blocks = sum(end // block_tokens + 3 for end in ends)
    tables = scattered_tables([end + block_tokens for end in ends], block_tokens, blocks)
    for index in range(1, len(spans)):
        tables[index] = tables[index - (spans[index][0] == ends[index - 1])]
    chunks = [Chunk([0] * n, start, t, None) for (start, n), t in zip(spans, tables, strict=True)]
    check_step(model, block_tokens, dtype, chunks, **options)


def check_step(
    model, block_tokens, dtype, chunks, *, programs=8, padding=0, fp8=False, **packing
) -> Step:
    """In the second layer, over random KV among NaN. `padding` is of each kind of record."""
    blocks = 1 + max(max(chunk.blocks) for chunk in chunks)
    kv_dtype, kv_scales = FP8 if fp8 else dtype, [(1, 1), (0.5, 0.004)]
    cpu = torch.device("cpu")
    plain_pool = nan_pool(model, blocks, block_tokens, FP8 if fp8 else torch.float32, cpu)
    cached_kv = plain_pool.values.float()
    for chunk in {id(each.blocks): each for each in reversed(chunks)}.values():
        cached = torch.arange(chunk.start)
        kv = torch.randn(chunk.start, 2, model.kv_heads, model.head_dim).to(kv_dtype).float()
        block = torch.tensor(chunk.blocks)[cached // block_tokens]
        cached_kv[block, 1, :, :, cached % block_tokens] = kv
    plain_pool.values.copy_(cached_kv)
    pool = nan_pool(model, blocks, block_tokens, kv_dtype)
    pool.values.copy_(plain_pool.values)
    rows = sum(len(chunk.tokens) for chunk in chunks)
    qk_norm = (0.5 + torch.rand(2, model.head_dim)).to(dtype) if model.qk_norm else None
    rotations = rotation_table(model.rope, model.head_dim, max(c.start for c in chunks) + rows)

    tiling = Tiling.choose(model.head_dim, dtype, kv_dtype, H100_SHARED_BYTES)
    packer = dataclasses.replace(tiling.packer(model, block_tokens, programs), **packing)
    packed, layout = packer.pack(chunks, lambda exact: exact._make(n + padding for n in exact))
    step = Step.view(on_device(packed), layout)
    qkv, plain_qkv = product_result(layout.rows, model.qkv_size, dtype, fp8)
    qkv.values[rows:] = torch.nan
    out = TritonOps(model, pool, kv_scales, on_device(rotations), tiling, packer).attend(
        qkv, None if qk_norm is None else on_device(qk_norm), 1, step, False
    )

    plain = TorchOps(model, plain_pool, kv_scales, rotations)
    plain_norm = None if qk_norm is None else qk_norm.float()
    expected = plain.attend(Scaled(plain_qkv[:rows]), plain_norm, 1, plain.plan(chunks), False)
    assert relative_error(out.values[:rows], expected.values) < TOLERANCE[dtype]
    stored, expected_stored = pool.values.cpu().float(), plain_pool.values.float()
    alike = stored.isclose(expected_stored, rtol=TOLERANCE[dtype], atol=1e-5, equal_nan=True)
    assert (~alike).sum() <= (3 if fp8 else 0)
    return step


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
@pytest.mark.heavy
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
    check_attention(model, 16, torch.float32, spans, programs=6, padding=1)


@pytest.mark.parametrize("window", [None, 3])
def test_drafts_share_their_streams_reading_in_a_padded_mixed_step(model, window):
    model = dataclasses.replace(model, heads=4, kv_heads=1, windows=(window, window))
    spans = [*((382 + draft, 1) for draft in range(6)), (0, 20), (9, 3), (12, 1), (40, 1)]
    check_attention(model, 16, torch.float32, spans, padding=2)


@pytest.mark.parametrize("dtype", [torch.float32, KERNEL_DTYPES[-1]])
def test_attention_over_kv_in_fp8_matches_its_emulation(model, dtype):
    model = dataclasses.replace(model, heads=4, kv_heads=1, head_dim=128)
    check_attention(model, 32, dtype, [(0, 1), (400, 1), (177, 40), (64, 2)], fp8=True)


@pytest.mark.parametrize(("head_dim", "window"), [(128, None), (64, 90), (80, None)])
@pytest.mark.heavy
def test_a_prompt_in_fp8_reads_the_cache_and_then_its_own_rows(model, head_dim, window):
    """One tile of keys has both, one needs no mask, and the last runs on into padding."""
    shape = {"heads": 2, "kv_heads": 1, "head_dim": head_dim, "windows": (window, window)}
    model, spans = dataclasses.replace(model, **shape), [(0, 20), (100, 290)]
    check_attention(model, 32, KERNEL_DTYPES[-1], spans, padding=4, fp8=True)


@pytest.mark.parametrize("dtype", [FP8, KERNEL_DTYPES[-1]])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 8, 6144), (1, 16, 512), (3, 32, 1536), (17, 64, 512)]
)
def test_a_matmul_of_a_few_rows(dtype, rows, outputs, inputs):
    values, weight = (torch.randn(count, inputs).to(dtype) for count in (rows, outputs))
    expected, scales = values.double() @ weight.double().T, None
    if dtype == FP8:
        scales = (torch.rand(rows), torch.rand(outputs))
        expected, scales = expected * scales[0][:, None] * scales[1], tuple(map(on_device, scales))
    tiling = choose_tiling(rows, weight)
    out = small_matmul(on_device(values), on_device(weight), tiling, torch.float32, scales)
    # A GPU's FP8 sums keep 14 bits.
    assert relative_error(out, expected) < (2e-3 if ON_GPU and dtype == FP8 else 1e-5)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "dtype"),
    [
        (0, 64, 2048, FP8),
        (33, 64, 2048, FP8),
        (1, 63, 2048, FP8),
        (2, 64, 2064, FP8),
        (1, 64, 2048, torch.float32),
    ],
)
def test_other_matmuls_are_left_to_cublas(rows, outputs, inputs, dtype):
    assert choose_tiling(rows, torch.empty(outputs, inputs, dtype=dtype)) is None


@pytest.mark.skipif(ON_GPU and not is_tuned_for(KERNEL_DEVICE), reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    ("count", "width", "inputs"),
    [
        (3, 48, 80),
        (300, 272, 144),
        (2200, 128, 16),
        # Llama-3.1-8B's MLP. Only a long sum fills the pipeline of loads.
        pytest.param(700, 14_336, 4096, marks=pytest.mark.skipif(not ON_GPU, reason="needs a GPU")),
    ],
)
def test_gated_matmul(count, width, inputs):
    rows, weight = (quantize(torch.randn(lines, inputs)) for lines in (count, 2 * width))
    gate, up = (rows.plain(torch.float64) @ weight.plain(torch.float64).T).chunk(2, dim=1)
    rows, weight = (Scaled(*map(on_device, each[:2])) for each in (rows, weight))
    out = gated_matmul(rows, weight, programs=4)
    assert relative_error(out, torch.nn.functional.silu(gate) * up) < 1e-2


def kernel_logits(folder, to_fp8=False):
    model = Architecture.read(folder)
    weights = load_weights(
        model,
        Checkpoint(folder),
        torch.float32,
        KERNEL_DEVICE,
        to_fp8=to_fp8,
        sparse_mlp_type=GroupedMlp,
    )
    rotations = on_device(rotation_table(model.rope, model.head_dim, 64))
    pool = nan_pool(model, 16, 4, FP8 if to_fp8 else torch.float32)
    tiling = Tiling.choose(model.head_dim, torch.float32, pool.values.dtype, H100_SHARED_BYTES)
    packer = tiling.packer(model, 4, 8)
    ops = TritonOps(model, pool, weights.kv_scales, rotations, tiling, packer)

    def logits(chunks):
        packed, layout = packer.pack(chunks)
        step = Step.view(on_device(packed), layout)
        wanted = on_device(torch.tensor(sampled_rows(chunks), dtype=torch.int64))
        return weights.head(Network(weights, None, 1).forward(ops, step, wanted))

    return logits


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_together_match_transformers(tiny, family):
    logits = kernel_logits(tiny(family))
    assert error_over_mixed_steps(logits, tiny(family), [2, 15], 4, 16, 12) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mixtral"])
def test_the_kernels_together_match_the_emulation_of_fp8(tiny, family):
    """One value that rounds the other way spoils its sequence, so most must match, not all."""
    chunks = [Chunk(random_prompt(1 + n), 0, [2 * n, 2 * n + 1], GREEDY) for n in range(8)]
    spec = make_spec(tiny(family), quantization="fp8", pool={"kv_dtype": "fp8"})
    emulated = BuiltinRunner(spec).logits(chunks)
    exact = BuiltinRunner(make_spec(tiny(family))).logits(chunks)
    actual = kernel_logits(tiny(family), to_fp8=True)(chunks).cpu()
    error, fp8_error = ((each - emulated).norm(dim=1).median() for each in (actual, exact))
    print(f"{family}: {error:.2g} from the emulation, which is {fp8_error:.2g} from float32")
    # A GPU's FP8 sums keep 14 bits, so there many values round the other way.
    assert error < (0.8 if ON_GPU else 0.01) * fp8_error
