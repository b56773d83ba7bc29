"""The ranges that a profiler sees in a step."""

from contextlib import nullcontext

from tests.worker.engines.builtin.helpers import GREEDY, make_spec
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk


def test_a_step_is_three_ranges(tiny):
    runner, names = BuiltinRunner(make_spec(tiny("llama"), gpus=0)), []
    runner.nvtx_range = lambda name: nullcontext(names.append(name))
    assert len(runner.run([Chunk([5, 6], 0, [0], GREEDY, [0])]).tokens) == 1
    assert names == ["baton.forward", "baton.logits", "baton.sample"]
