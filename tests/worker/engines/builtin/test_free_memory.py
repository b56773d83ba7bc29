"""A replacement that starts while a dead worker's GPU memory is still in use."""

import dataclasses
import gc
import logging
import threading

import pytest
import torch

from protocol.errors import SetupError
from tests.worker.engines.builtin.helpers import ON_GPU, make_spec, write_config
from worker.engines.builtin.cuda.allocation import allocate_shareable
from worker.engines.builtin.free_memory import WAIT_S, wait_for_share
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.sizing import GIB, Footprint

# About an 8B model, whose pool is 20 GiB on a share of 40.
FOOTPRINT = Footprint(
    weight_bytes=15 * GIB,
    working_bytes=5 * GIB,
    block_bytes=4 << 20,
    least_blocks=256,
    pool_grows=True,
)


def start(free_gib_from_s, footprint=FOOTPRINT, share_gib=40):
    """The GiB that the worker takes, and the seconds that it waits."""
    sleeps = []

    def free_bytes():
        return int(free_gib_from_s[max(s for s in free_gib_from_s if s <= sum(sleeps))] * GIB)

    return wait_for_share(footprint, share_gib * GIB, free_bytes, sleeps.append) / GIB, sum(sleeps)


def test_a_worker_whose_share_is_free_does_not_wait():
    assert start({0: 80}) == (40, 0)


@pytest.mark.parametrize(
    "free_gib_from_s",
    [{0: 3, 1: 22, 4: 42}, {0: 22, 4: 42}, {0: 22, 3.75: 38, 4: 42}],
    ids=["nothing released yet", "only the pool is held", "released in parts"],
)
def test_a_replacement_waits_for_its_whole_share(free_gib_from_s, caplog):
    assert start(free_gib_from_s) == (40, 4)
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_little_memory_in_other_use_is_not_waited_for():
    taken_gib, waited_s = start({0: 38})
    assert taken_gib == 38
    assert waited_s < 1


def test_memory_that_never_comes_back_gives_a_smaller_pool_and_a_warning(caplog):
    assert start({0: 25}) == (25, WAIT_S)
    assert "expects 40.0 GiB of GPU memory and only 25.0 GiB is free, so its KV" in caplog.text


def test_a_pool_of_a_fixed_size_waits_only_for_what_it_needs():
    fixed = dataclasses.replace(FOOTPRINT, pool_grows=False)
    assert start({0: 20, 2: 21}, fixed) == (21, 2)


def test_a_share_that_is_too_small_is_refused_without_a_wait():
    taken_gib, waited_s = start({0: 5}, share_gib=10)
    assert waited_s == 0
    with pytest.raises(SetupError, match=r"but has 10\.00 GiB"):
        FOOTPRINT.pool_blocks(int(taken_gib * GIB))


@pytest.mark.slow
@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_runner_that_starts_on_a_full_gpu_gets_a_whole_pool(tmp_path):
    spec = make_spec(write_config(tmp_path), kv_cache_tokens=None, weights="random", gpus=0.5)
    whole_blocks = BuiltinRunner(spec).memory.total_blocks
    gc.collect()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    held = [allocate_shareable(free_bytes - total_bytes // 4)]
    threading.Timer(3, held.clear).start()
    assert BuiltinRunner(spec).memory.total_blocks == whole_blocks
