"""The experts' kernels against plain PyTorch: on the GPU if there is one, else interpreted."""

from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import silu

from tests.worker.engines.builtin.helpers import (
    KERNEL_DEVICE,
    KERNEL_DTYPES,
    ON_GPU,
    relative_error,
)
from worker.engines.builtin.cuda.experts import GroupedMlp, multiply_grouped
from worker.engines.builtin.cuda.routing import route
from worker.engines.builtin.experts import ExpertStack
from worker.engines.builtin.families.family import ExpertLayout
from worker.engines.builtin.linear import FP8, FP8_MAX, Scaled
from worker.engines.builtin.mlp import SparseMlp

pytestmark = pytest.mark.heavy
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}
NARROW = KERNEL_DTYPES[-1]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def layout_of(count, per_token, width=48, renormalize=True):
    return ExpertLayout(count, per_token, width, renormalize, "", (), "")


def random_stack(experts, outputs, inputs, dtype, scales):
    values = torch.randn(experts, outputs, inputs)
    if scales is None:
        return ExpertStack((values * inputs**-0.5).to(dtype))
    shape = (outputs, 1) if scales == "channel" else (outputs // 128, inputs // 128)
    return ExpertStack(values.to(FP8), (0.5 + torch.rand(experts, *shape)) * inputs**-0.5)


class Layer:
    """The same weights in the kernels, and in the CPU's float32."""

    def __init__(self, layout, hidden, dtype, scales=None):
        count, width = layout.count, layout.intermediate_size
        self.router = (torch.randn(count, hidden) * hidden**-0.5).to(dtype)
        # A row's first value can then pull it towards the last experts.
        self.router[:, 0] = (torch.arange(count) >= count - layout.per_token).to(dtype)
        shapes = (2 * width, hidden), (hidden, width)
        stacks = [random_stack(count, *shape, dtype, scales) for shape in shapes]
        moved = [[t.to(KERNEL_DEVICE) for t in each if t is not None] for each in stacks]
        self.kernels = GroupedMlp(
            self.router.to(KERNEL_DEVICE), *(ExpertStack(*each) for each in moved), layout
        )
        wide = stacks if scales else [ExpertStack(each.values.float()) for each in stacks]
        self.stacks, self.layout = stacks, layout
        self.plain = SparseMlp(self.router.float(), *wide, layout)

    def rows(self, count, pull=0):
        rows = torch.randn(count, self.router.shape[1])
        rows[:, 0] = pull
        return rows.to(self.router.dtype)

    def actual(self, rows, padding=None):
        terms = self.kernels(Scaled(rows.to(KERNEL_DEVICE)), None, None, padding).values
        return terms.float().sum(1).cpu()

    def expected(self, rows):
        return self.plain(Scaled(rows.float()), None, None, None).values

    def assert_each_stage_matches(self, rows):
        """Compares each FP8 stage with PyTorch, given the input that the kernel itself had.

        A value halfway between two FP8 numbers rounds either way, by the last bit of a division.
        That can move a row's result by 5%, so one limit for all the stages would hide much.
        """
        target = "worker.engines.builtin.cuda.experts.multiply_grouped"
        with patch(target, wraps=multiply_grouped) as spy:
            actual = self.actual(rows)
        (taken, _, dispatch, gated, _), (inner, *_) = (call.args for call in spy.call_args_list)
        taken, inner = rounded_from(rows, taken), rounded_from(gated, inner)
        weights, expected = self._router_weights(rows), torch.zeros(rows.shape)
        for expert, count in enumerate(dispatch.counts.tolist()):
            if not count:
                continue
            pairs = dispatch.pairs[expert, :count].cpu().long()
            members = pairs // self.layout.per_token
            gate_up, down = (each.matrix(expert, torch.float32) for each in self.stacks)
            gate, up = (taken[members] @ gate_up.T).chunk(2, dim=1)
            assert relative_error(gated.cpu()[pairs], silu(gate) * up) < TOLERANCE[NARROW]
            expected[members] += inner[pairs] @ down.T * weights[members, expert, None]
        assert dispatch.counts.sum() == weights.count_nonzero()
        assert relative_error(actual, expected) < TOLERANCE[NARROW]

    def _router_weights(self, rows):
        """[row, expert], renormalised, with 0 for an expert that the row does not choose."""
        scores = rows.float() @ self.router.float().T
        best = scores.topk(self.layout.per_token)
        return torch.zeros_like(scores).scatter(1, best.indices, best.values.softmax(1))


def rounded_from(source, quantized):
    """What `quantized` stands for. Each value must be an FP8 number nearest to its source."""
    source, scales = source.cpu().float(), quantized.row_scales.cpu()[:, None]
    torch.testing.assert_close(scales, source.abs().amax(1, keepdim=True) / FP8_MAX)
    values, exact = quantized.values.cpu().float(), source / scales
    least_error = (exact.clamp(-FP8_MAX, FP8_MAX).to(FP8).float() - exact).abs()
    # A GPU may round to float16 on the way.
    assert ((values - exact).abs() <= least_error + exact.abs() / 512 + 1e-6).all()
    return values * scales


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    ("experts", "per_token", "rows", "pull"),
    [(12, 2, 1, 0), (12, 3, 3, 0), (5, 1, 40, 30), (3, 3, 5, 0)],
    ids=["one row", "some are empty", "one takes every row", "all take every row"],
)
def test_any_routing(dtype, experts, per_token, rows, pull):
    layer = Layer(layout_of(experts, per_token, renormalize=rows > 1), 80, dtype)
    rows = layer.rows(rows, pull)
    if pull:
        assert set((rows.float() @ layer.router.float().T).argmax(1).tolist()) == {experts - 1}
    assert relative_error(layer.actual(rows), layer.expected(rows)) < TOLERANCE[dtype]


@pytest.mark.parametrize("scales", ["channel", "block"])
@pytest.mark.parametrize(("experts", "rows"), [(7, 3), (2, 25)])
def test_fp8_matches_its_emulation(scales, experts, rows):
    layer = Layer(layout_of(experts, 2, width=256), 256, NARROW, scales)
    rows = layer.rows(rows)
    actual, expected = layer.actual(rows), layer.expected(rows)
    # Rounding the activations is itself 0.04 off.
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < (0.02 if ON_GPU else 0.002)
    layer.assert_each_stage_matches(rows)


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take minutes")
@pytest.mark.parametrize("scales", [None, "channel", "block"])
def test_every_tile_with_even_and_lopsided_routing(scales):
    layer = Layer(layout_of(32, 8, width=512), 1024, NARROW, scales)
    for count in (1, 7, 32, 70, 150, 300, 700):
        for pull in (0, 8):
            rows = layer.rows(count, pull)
            actual = layer.actual(rows)
            if scales:
                layer.assert_each_stage_matches(rows)
            else:
                assert relative_error(actual, layer.expected(rows)) < TOLERANCE[NARROW]
            # The order of an expert's rows differs from run to run.
            assert torch.equal(actual, layer.actual(rows))


def test_an_activation_too_large_for_float16_saturates():
    layer = Layer(layout_of(4, 2), 80, torch.float16)
    rows = layer.rows(3) * 1000
    assert layer.expected(rows).abs().max() > torch.finfo(torch.float16).max
    assert layer.actual(rows).isfinite().all()


def test_padding_touches_no_expert_and_nan_spoils_no_other_row():
    layout = layout_of(6, 2)
    layer = Layer(layout, 80, torch.float32)
    rows = layer.rows(5)
    rows[[1, 4]] = torch.nan
    padding = torch.tensor([[0, 9], [7, 9], [3, 9], [-1, 9], [-1, 9]], device=KERNEL_DEVICE)[:, 0]
    dispatch = route(
        rows.to(KERNEL_DEVICE),
        layer.kernels.router,
        layout,
        padding,
        layer.kernels.counts,
        fp8=False,
    )
    listed = [
        pair
        for pairs, count in zip(dispatch.pairs, dispatch.counts, strict=True)
        for pair in pairs[:count].tolist()
    ]
    assert sorted(listed) == list(range(6))
    assert relative_error(layer.actual(rows, padding)[[0, 2]], layer.expected(rows[[0, 2]])) < 1e-5


@pytest.mark.parametrize("experts", [7, 160])
def test_experts_that_tie_are_chosen_in_order(experts):
    rows, router = torch.ones(1, 16), torch.ones(experts, 16)
    router[-1] = 2
    on_device = (each.to(KERNEL_DEVICE) for each in (rows, router))
    counts = torch.ones(experts, dtype=torch.int32, device=KERNEL_DEVICE)
    dispatch = route(*on_device, layout_of(experts, 3), None, counts, fp8=False)
    assert dispatch.counts.nonzero().flatten().tolist() == [0, 1, experts - 1]
    assert dispatch.pairs[[-1, 0, 1], 0].tolist() == [0, 1, 2]
