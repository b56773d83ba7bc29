"""The draw's properties in plain PyTorch, and that the kernel makes the same draws."""

import itertools
import math

import pytest
import torch

from protocol.worker_pb2 import Sampling
from tests.worker.engines.builtin.helpers import KERNEL_DEVICE, KERNEL_DTYPES
from worker.engines.builtin import sampling as plain
from worker.engines.builtin.cuda import sampling as kernel
from worker.engines.paged.runner import Chunk

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2])


def at(position, banned=(), **fields):
    return Chunk([0], position - 1, [], Sampling(**fields), banned)


def draw(logits, chunks, sampler=plain):
    logits = logits.expand(len(chunks), -1).clone(memory_format=torch.contiguous_format)
    draws = plain.Draws.of(chunks, logits.shape[1])
    return sampler.sample(logits.to(KERNEL_DEVICE) if sampler is kernel else logits, draws).tolist()


@pytest.fixture(params=[plain, kernel], ids=["plain", "kernel"])
def sampler(request):
    return request.param


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"temperature": 1}, [0, 1, 2, 3, 4]),
        ({"temperature": 2.5, "top_p": 1, "top_k": 99}, [0, 1, 2, 3, 4]),
        ({"temperature": 1, "top_k": 2}, [1, 3]),
        ({"temperature": 1, "top_p": 0.7}, [1, 3, 4]),
        ({"temperature": 0.5, "top_p": 0.7}, [1, 3]),
        ({"temperature": 1, "top_p": 0.7, "top_k": 3}, [1, 3]),
        ({"temperature": 1, "top_p": 0.5, "banned": [1]}, [3, 4]),
    ],
)
def test_draws_follow_the_distribution(fields, kept):
    chunks = [at(p, seed=seed, **fields) for seed in range(50) for p in range(1, 41)]
    counts = torch.tensor(draw(PROBABILITIES.log(), chunks)).bincount(minlength=5)
    assert counts.nonzero().flatten().tolist() == kept
    weights = PROBABILITIES[kept] ** (1 / fields["temperature"])
    expected = len(chunks) * weights / weights.sum()
    # Chi-squared passes 18.5 once in a thousand at four degrees of freedom.
    assert ((counts[kept] - expected) ** 2 / expected).sum() < 18.5


def test_noise_is_gumbel_and_unrelated_between_neighbouring_keys():
    noise = torch.stack([plain.gumbel_noise(key, 200_000) for key in (0, 1, 2**32)])
    assert noise.mean() == pytest.approx(0.5772, abs=0.01)
    assert noise.var() == pytest.approx(math.pi**2 / 6, abs=0.02)
    assert (noise.corrcoef() - torch.eye(3)).abs().max() < 0.01


def test_a_draw_depends_on_seed_and_position_alone():
    flat = torch.zeros(50_000)
    seeds = (0, 1, 2**32, 2**63, 2**64 - 1)
    chunks = [at(position, seed=seed, temperature=1) for seed in seeds for position in (3, 4)]
    tokens = draw(flat, chunks)
    assert len(set(tokens)) == len(chunks)
    assert draw(flat, chunks[::-1]) == tokens[::-1]
    assert draw(flat, [Chunk([7, 8, 9], 0, [], chunks[0].sampling)]) == tokens[:1]


def test_the_limits_of_each_setting_are_greedy(sampler):
    limits = [{"temperature": t} for t in (0, 5e-324, 1e-40, 1e-8)]
    limits += [{"temperature": 1, "top_k": 1}, {"temperature": 1, "top_p": 1e-300}]
    chunks = [at(5, seed=seed, **fields) for seed, fields in enumerate(limits)]
    assert draw(torch.tensor([-900.0, 80.0, 80.01, 79.0]), chunks, sampler) == [2] * len(chunks)


def test_banned_tokens_bind_their_own_row(sampler):
    chunks = [at(1, banned=[1, 6]), at(1), at(1, banned=[1, 3, 4, 2], temperature=1e300)]
    assert draw(PROBABILITIES.log(), chunks, sampler) == [3, 1, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with numpy.
@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 1e-9}, {"temperature": 1, "top_k": 2, "top_p": 0.5}]
)
def test_broken_logits_still_give_a_token(sampler, fields):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[nan, -5, nan], [0, nan, inf], [nan] * 3, [-inf] * 3])
    chunks = [at(1, **fields), at(1, **fields), at(1, banned=[0, 1], **fields), at(1, **fields)]
    *tokens, last = draw(logits, chunks, sampler)
    assert tokens == [1, 2, 2]
    assert last in range(3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "top_k": 3, "top_p": 0.5}])
def test_any_finite_logit_beats_a_masked_one(sampler, fields):
    most = torch.finfo(torch.float32).max
    logits = torch.tensor([[-math.inf, -most, -math.inf, -math.inf], [-math.inf, -most, most, 0]])
    assert draw(logits, [at(1, **fields)] * 2, sampler) == [1, 2]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(("vocab_size", "offset"), [(301, 0), (301, -20), (20_000, 0)])
def test_the_kernel_draws_the_same_tokens(dtype, vocab_size, offset):
    settings = itertools.product((0.7, 3), (0, 7), (0, 0.6))
    chunks = [at(1)] + [
        at(9, banned=[row], seed=2**64 - 1 - row, temperature=temperature, top_k=k, top_p=p)
        for row, (temperature, k, p) in enumerate(settings)
    ]
    noise = torch.randn(len(chunks), vocab_size, generator=torch.Generator().manual_seed(0))
    logits = (noise + offset).to(dtype)
    assert draw(logits, chunks, kernel) == draw(logits, chunks)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "fields",
    [
        # On flat logits, these need a few redraws, and more than are allowed.
        {"top_p": 0.2},
        {"top_p": 1e-4},
        # The longest list and the shortest bisection.
        {"top_k": 128, "top_p": 0.3},
        {"top_k": 129, "top_p": 0.3},
    ],
    ids=str,
)
def test_the_kernel_finds_each_cut_among_equal_logits(fields, dtype):
    noise = torch.randn(3, 5000, generator=torch.Generator().manual_seed(1))
    logits = (noise * 20).round().to(dtype) / 64
    chunks = [at(3, seed=seed, temperature=1, **fields) for seed in range(len(logits))]
    assert draw(logits, chunks, kernel) == draw(logits, chunks)
