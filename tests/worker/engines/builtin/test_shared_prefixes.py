"""Attention that reads a shared prefix once: its kernels, and how a step is packed for them."""

import dataclasses
import random
from collections import Counter
from itertools import count, islice

import pytest
import torch

from tests.support.tiny_models import reference_logits
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    KERNEL_DEVICE,
    KERNEL_DTYPES,
    ON_GPU,
    make_spec,
    relative_error,
    write_config,
)
from tests.worker.engines.builtin.test_kernels import (
    H100_SHARED_BYTES,
    check_step,
    nan_pool,
    on_device,
)
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.cuda.graphs import GraphLayouts
from worker.engines.builtin.cuda.ops import TritonOps
from worker.engines.builtin.cuda.step import NO_SLOT, Step
from worker.engines.builtin.cuda.tiling import Tiling
from worker.engines.builtin.forward import Network
from worker.engines.builtin.linear import FP8
from worker.engines.builtin.rope import rotation_table
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.weight_sources import Checkpoint
from worker.engines.builtin.weights import load_weights
from worker.engines.paged.runner import Chunk
from worker.engines.paged.shared_prefixes import PrefixSharing
from worker.settings import Batching

BLOCK_TOKENS = 32
# The interpreter is too slow for prefixes that are long enough to pay.
EAGER_SHARING = PrefixSharing(BLOCK_TOKENS, cost_streams=1, least_tokens=1, least_saved_tokens=0)


class Tables:
    """Hands out blocks, and makes chunks that follow the given blocks."""

    def __init__(self):
        self._free = count()

    def prefix(self, tokens):
        return list(islice(self._free, tokens // BLOCK_TOKENS))

    def chunk(self, prefix, cached_tokens, new_tokens=1):
        blocks = prefix + self.prefix(cached_tokens + new_tokens + 2 * BLOCK_TOKENS)
        return Chunk([0] * new_tokens, len(prefix) * BLOCK_TOKENS + cached_tokens, blocks, None)


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    return Architecture.read(write_config(tmp_path))


def h100_packer(model):
    model = dataclasses.replace(model, heads=32, kv_heads=8)
    tiling = Tiling.choose(128, torch.bfloat16, FP8, H100_SHARED_BYTES)
    return tiling.packer(model, BLOCK_TOKENS, multiprocessors=132)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "fp8"),
    [
        (4, 1, 128, KERNEL_DTYPES[-1], True),
        (6, 2, 80, KERNEL_DTYPES[-1], False),
        (1, 1, 10, torch.float32, False),
    ],
)
@pytest.mark.heavy
def test_streams_drafts_and_prompts_in_several_and_nested_groups(
    model, heads, kv_heads, head_dim, dtype, fp8
):
    model = dataclasses.replace(model, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    tables = Tables()
    system, other = tables.prefix(288), tables.prefix(128)
    document = system + tables.prefix(128)
    drafted = tables.chunk(other, 5)
    chunks = [
        tables.chunk(document, 0),
        tables.chunk(other, 300),
        tables.chunk([], 140),
        tables.chunk(system, 7, new_tokens=40),
        drafted,
        dataclasses.replace(drafted, start=drafted.start + 1),
        tables.chunk(document, 33),
        tables.chunk([], 0, new_tokens=20),
    ]
    step = check_step(
        model, BLOCK_TOKENS, dtype, chunks, programs=6, padding=2, fp8=fp8, sharing=EAGER_SHARING
    )
    assert set(step.prefix_parts[:-2, 4].tolist()) == {128, 256, 384}


@pytest.mark.heavy
def test_a_prefix_that_pays_is_shared_by_default_and_a_window_prevents_it(model):
    model = dataclasses.replace(model, heads=2, kv_heads=1)
    tables = Tables()
    prefix = tables.prefix(1792)
    chunks = [*(tables.chunk(prefix, 3 * n) for n in range(4)), tables.chunk(prefix, 1, 20)]
    assert len(check_step(model, BLOCK_TOKENS, torch.float16, chunks).prefix_parts)
    model = dataclasses.replace(model, windows=(None, 50))
    assert not len(check_step(model, BLOCK_TOKENS, torch.float16, chunks).prefix_parts)


def staggered_replies(logits_of, prefixes, new_tokens):
    """Greedy replies that start a step apart, so that each group forms and ends in mid-reply.

    Returns each sequence's tokens, and the logits of its reply.
    """
    tables, rng = Tables(), random.Random(0)
    blocks = [tables.prefix(len(prefix)) for prefix in prefixes]
    logits_of([Chunk(p, 0, b, GREEDY) for p, b in zip(prefixes, blocks, strict=True)])
    streams = []
    for n in range(3 * len(prefixes)):
        own = rng.choices(range(512), k=rng.choice([1, 12]))
        chunk = tables.chunk(blocks[n % len(prefixes)], 0, len(own))
        chunk.tokens, chunk.sampling = own, GREEDY
        streams.append((chunk, prefixes[n % len(prefixes)] + own, []))
    for step in range(len(streams) + new_tokens - 1):
        running = streams[max(0, step + 1 - new_tokens) : step + 1]
        rows = logits_of([chunk for chunk, _, _ in running]).cpu()
        for (chunk, tokens, logits), row in zip(running, rows, strict=True):
            tokens.append(int(row.argmax()))
            logits.append(row)
            chunk.start, chunk.tokens = len(tokens) - 1, tokens[-1:]
    return [(tokens, torch.stack(logits)) for _, tokens, logits in streams]


def assert_replies_are_transformers(folder, replies):
    for tokens, logits in replies:
        expected = reference_logits(folder, tokens[:-1])[-len(logits) :]
        assert relative_error(logits, expected) < 1e-4
        assert expected.argmax(1).tolist() == tokens[-len(logits) :]


@pytest.mark.slow
def test_float32_replies_are_the_same_with_and_without_sharing(tiny):
    folder = tiny("llama")
    model = Architecture.read(folder)
    weights = load_weights(model, Checkpoint(folder), torch.float32, KERNEL_DEVICE)
    rotations = on_device(rotation_table(model.rope, model.head_dim, 256))
    # Wider tiles than a GPU has room for in float32, since the interpreter is slow for each tile.
    tiling = Tiling.choose(model.head_dim, torch.float32 if ON_GPU else FP8, torch.float32, 2**20)
    prefixes = [random.Random(n).choices(range(512), k=128) for n in range(2)]
    groups = Counter()

    def replies(sharing):
        packer = dataclasses.replace(tiling.packer(model, BLOCK_TOKENS, 2), sharing=sharing)
        pool = nan_pool(model, 32, BLOCK_TOKENS, torch.float32)
        ops = TritonOps(model, pool, weights.kv_scales, rotations, tiling, packer)

        def logits(chunks):
            packed, layout = packer.pack(chunks)
            groups[layout.prefix_parts] += 1
            last_rows = torch.tensor([len(chunk.tokens) for chunk in chunks]).cumsum(0) - 1
            step = Step.view(on_device(packed), layout)
            return weights.head(Network(weights, None, 1).forward(ops, step, on_device(last_rows)))

        return staggered_replies(logits, prefixes, new_tokens=4)

    shared = replies(EAGER_SHARING)
    assert set(groups) == {0, 1, 2}
    assert [tokens for tokens, _ in shared] == [tokens for tokens, _ in replies(None)]
    assert_replies_are_transformers(folder, shared)


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
def test_groups_come_and_go_in_cuda_graphs(tiny, monkeypatch):
    folder, layouts, padded = tiny("llama"), [], GraphLayouts.padded
    spec = make_spec(folder, 4096, gpus=1, dtype="float32", block_tokens=BLOCK_TOKENS)
    monkeypatch.setattr("worker.engines.builtin.cuda.tiling.PrefixSharing", lambda _: EAGER_SHARING)
    runner = BuiltinRunner(spec)
    runner.memory.values.fill_(torch.nan)

    def recorded(self, exact):
        layouts.append(padded(self, exact))
        assert layouts[-1] in self
        return layouts[-1]

    monkeypatch.setattr(GraphLayouts, "padded", recorded)
    prefixes = [random.Random(n).choices(range(512), k=k) for n, k in enumerate([128, 288])]
    assert_replies_are_transformers(folder, staggered_replies(runner.logits, prefixes, 8))
    assert len({(each.tiles > 0, each.prefix_parts > 0) for each in layouts}) == 4


def random_step(rng, most_groups):
    tables = Tables()
    prefixes = [[]]
    for _ in range(rng.randint(0, most_groups)):
        prefixes.append(rng.choice(prefixes[:2]) + tables.prefix(int(2 ** rng.uniform(7, 13))))
    sizes = [1] * rng.randint(1, 90) + [rng.randint(2, 240) for _ in range(rng.randint(0, 8))]
    return [tables.chunk(rng.choice(prefixes), int(2 ** rng.uniform(0, 14)), n) for n in sizes]


@pytest.mark.heavy
def test_any_step_of_a_few_prompts_fits_a_graph(model):
    rng, packer = random.Random(0), h100_packer(model)
    layouts = GraphLayouts(packer, Batching(2048, 100))
    for most_groups in [0, 2, 20] * 40:
        chunks = random_step(rng, most_groups)
        assert packer.pack(chunks, layouts.padded)[1] in layouts


@pytest.mark.heavy
def test_each_row_reads_each_of_its_blocks_once_and_each_slot_has_one_writer(model):
    rng, packer = random.Random(1), h100_packer(model)
    for _ in range(8):
        chunks = random_step(rng, 6)
        step = Step.view(*packer.pack(chunks))
        tables, merges = step.block_tables.tolist(), step.merges.tolist()
        reads, writers = [[] for _ in step.rows], {}

        def read(row, table, start, end, slot, tables=tables, reads=reads, writers=writers):
            first, last = start // BLOCK_TOKENS, (end - 1) // BLOCK_TOKENS
            reads[row] += tables[table + first : table + last + 1]
            assert slot not in writers
            writers |= {} if slot == NO_SLOT else {slot: row}

        for first, rows, table, start, end, index, _, _ in step.prefix_parts.tolist():
            for row, slot, _, stride in merges[first : first + rows]:
                read(row, table, start, end, slot + index * stride)
        for row, rows, position, table, _, shared, slot, _ in step.tiles.tolist():
            for n in range(rows):
                read(row + n, table, shared, position + n + 1, slot + n * (slot != NO_SLOT))
        for row, end, table, index, _, rows, shared, slot in step.parts.tolist():
            for n in range(rows):
                # The kernel divides the context, so the first part stands for all of them here.
                start, stop = (shared, end - rows + n + 1) if index == 0 else (0, 0)
                read(row + n, table, start, stop, slot + n * (slot != NO_SLOT))

        assert [sorted(blocks) for blocks in reads] == [
            chunk.blocks[: (chunk.start + n) // BLOCK_TOKENS + 1]
            for chunk in chunks
            for n in range(len(chunk.tokens))
        ]
        assert writers == {
            slot + n * stride: row for row, slot, slots, stride in merges for n in range(slots)
        }
        assert sorted(writers) == list(range(step.slots))
