"""The kernels for penalties, masks and log probabilities, against plain PyTorch."""

import math

import numpy as np
import pytest
import torch

from tests.worker.engines.builtin.helpers import KERNEL_DEVICE, KERNEL_DTYPES, ON_GPU
from worker.engines.builtin.cuda import logprobs as logprobs_kernel
from worker.engines.builtin.cuda import shaping as shaping_kernel
from worker.engines.builtin.options.logprobs import IMPOSSIBLE, PendingScores, score
from worker.engines.builtin.options.shaping import NO_TOKEN, SHAPE, Shaping, shape
from worker.engines.builtin.sampling import LIMIT
from worker.engines.paged.runner import pending_token

# The interpreter computes with numpy, which warns of infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
VOCAB_SIZES = [13, 4099, *([128_256] if ON_GPU else [])]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def kernel_scores(logits, tokens, wanted):
    logits, tokens = logits.to(KERNEL_DEVICE), tokens.to(KERNEL_DEVICE)
    pending = PendingScores(logprobs_kernel.score, logits, tokens, wanted)
    tokens.cpu()  # Waits for the device.
    return pending.read()


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_the_kernel_shapes_and_counts_alike(dtype, vocab_size):
    shapes = [
        (-1, NO_TOKEN, -1, 1, 0, 0),
        (2, vocab_size - 1, -1, 1.3, 0.5, -0.25),
        (-1, NO_TOKEN, 1, 1, 0, 0),
        (0, pending_token(1), 0, 0.5, -1, 2),
        (3, NO_TOKEN, -1, LIMIT, LIMIT, LIMIT),
    ]
    logits = (3 * noise(len(shapes), vocab_size)).to(dtype)
    logits[:, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    counts = (2 * noise(4, vocab_size)).clamp(min=0).int()
    # A tokeniser may have more tokens than its model.
    masks = noise(2, vocab_size // 32 + 3).view(torch.int32)
    state = counts, masks, torch.tensor([0, 7], dtype=torch.int32)
    plain = Shaping(np.array(shapes, SHAPE), *(each.clone() for each in state))
    fused = Shaping(plain.rows, *(each.to(KERNEL_DEVICE, copy=True) for each in state))

    shaped = shaping_kernel.shape(logits.to(KERNEL_DEVICE), fused)
    torch.testing.assert_close(shaped.cpu(), shape(logits, plain))
    assert torch.equal(fused.counts.cpu(), plain.counts)
    assert (plain.counts - counts).nonzero().tolist() == [[0, 7], [2, vocab_size - 1]]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_the_kernel_gives_the_same_log_probabilities(dtype, vocab_size):
    logits, tokens = (3 * noise(4, vocab_size)).to(dtype), torch.tensor([5, 0, 12, 3]).int()
    wanted = [(3, 20), (0, 0), (2, 3)]
    expected = PendingScores(score, logits, tokens, wanted).read()
    actual = kernel_scores(logits, tokens, wanted)
    for (row, count), ours, theirs in zip(wanted, actual, expected, strict=True):
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
        assert ours.top_logprobs == pytest.approx(list(theirs.top_logprobs), abs=1e-4)
        assert ours.top_token_ids == (-logits[row]).argsort(stable=True)[:count].tolist()


def test_the_likeliest_tokens_may_be_equal_and_share_a_column():
    logits, best = torch.zeros(1, 9000), [4100, 4, 8196, 5]
    logits[0, best] = torch.tensor([3.0, 2, 2, 1])
    [scores] = kernel_scores(logits, torch.zeros(1).int(), [(0, 6)])
    assert scores.top_token_ids == [*best, 0, 1]


def test_broken_logits_have_finite_log_probabilities():
    logits = torch.tensor([[0, -math.inf, -1e9], [0, math.nan, 1], [0, math.inf, 1]])
    arguments = logits, torch.ones(3).int(), [(row, 3) for row in range(3)]
    for scores in (kernel_scores(*arguments), PendingScores(score, *arguments).read()):
        assert [each.logprob for each in scores] == [IMPOSSIBLE] * 3
        assert scores[0].top_logprobs == [0, IMPOSSIBLE, IMPOSSIBLE]
        assert {token for each in scores for token in each.top_token_ids} == {0, 1, 2}
