"""The step times of a mixture of experts, from a profile to a worker's costs and back."""

import asyncio
import dataclasses
import json

import msgspec
import pytest

from cluster.config.file import parse_config
from cluster.config.profiles import format_profile, read_profile
from cluster.tools.profiler import measure_profile
from cluster.tools.simulation.virtual_time import simulate
from protocol.errors import SetupError
from protocol.model import ModelLimits
from protocol.step_costs import touched_share
from tests.support.word_model import save_weightless_model
from tests.support.workers import worker_spec
from worker.engines.paged.runner import StepWork
from worker.engines.paged.step_timer import StepTimer
from worker.engines.sim.runner import SimRunner

DENSE = read_profile("llama-3.1-8b-h100")
SIZES = (1, 2, 4, 8, 16, 32, 64, 1024)
STEP_MS = {size: 2 + 10 * touched_share(1 / 16, size) for size in SIZES}
SPARSE = msgspec.structs.replace(
    DENSE,
    format=2,
    expert_fraction=1 / 16,
    decode_ms=list(STEP_MS.items()),
    prefill_ms=[(size, ms + size / 100) for size, ms in STEP_MS.items()],
)


def test_only_the_profile_of_a_mixture_needs_format_2(tmp_path):
    assert "expert_fraction" not in json.loads(format_profile(DENSE))
    (path := tmp_path / "own.json").write_text(format_profile(SPARSE))
    assert read_profile(str(path)) == SPARSE
    path.write_text(format_profile(SPARSE).replace('"format": 2', '"format": 1'))
    with pytest.raises(SetupError, match="expert_fraction needs format 2"):
        read_profile(str(path))


def test_a_worker_knows_the_cost_of_experts_before_its_first_request(word_model):
    spec = dataclasses.replace(worker_spec(word_model, "decode").engine, profile=SPARSE)

    async def calibrated():
        runner, timer = SimRunner(spec, range(100), 100), StepTimer(asyncio.get_running_loop().time)
        await timer.calibrate(runner, await runner.open(), spec.block_tokens, 1024, 64)
        return timer

    timer = simulate(calibrated())
    for work in (StepWork(4, 0, 0, 0), StepWork(64, 0, 0, 0), StepWork(0, 0, 32, 0)):
        assert timer.begin(work) == pytest.approx(SPARSE.step_s(work), rel=0.03)


@pytest.mark.model
def test_the_profiler_measures_more_small_steps_of_a_mixture(tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    model = save_weightless_model(tmp_path, architectures=["MixtralForCausalLM"], **experts)
    assert ModelLimits.read(model).expert_fraction == 0.25
    pool = {"step_tokens": 64, "max_sequences": 4, "kv_cache_tokens": 2048}
    config = {"model": str(model), "engine": "builtin", "weights": "random"}
    profile = measure_profile(parse_config(config | {"pools": {"decode": pool}}), None, print)
    assert (profile.format, profile.expert_fraction) == (2, 0.25)
    assert [streams for streams, _ in profile.decode_ms] == [1, 2, 3, 4]
    assert [tokens for tokens, _ in profile.prefill_ms[:4]] == [2, 3, 4, 6]
