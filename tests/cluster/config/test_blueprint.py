import pytest

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.config.model_files import resolve_model
from cluster.config.preflight import check_gpus, check_memory
from cluster.hardware import Gpu, local_gpus
from protocol.errors import SetupError
from tests.support.smollm import SMOLLM

GIB = 1 << 30


@pytest.fixture
def draw(word_model):
    def draw(gpu_count, prefill=None, decode=None, **keys):
        pools = {"prefill": prefill, "decode": decode}
        config = {"model": str(word_model), "engine": "builtin", "pools": pools} | keys
        return draw_blueprint(parse_config(config), gpu_count)

    return draw


def gpus(count, free_gib=80):
    return [Gpu(index, "H100", 80 * GIB, free_gib * GIB) for index in range(count)]


@pytest.mark.parametrize(
    ("gpu_count", "prefill", "decode", "shares"),
    [
        (0, {}, {}, [0, 0]),
        (1, {}, {}, [0.5, 0.5]),
        (2, {}, {}, [1, 1]),
        (8, {}, {}, [1, 1]),
        (1, {}, {"min_replicas": 2}, [0.33, 0.33]),
        (2, {"gpus_per_worker": 1}, {"min_replicas": 2}, [1, 0.5]),
        (1, {"engine": "sim"}, {}, [0, 1]),
    ],
)
def test_workers_get_a_gpu_each_or_share(draw, gpu_count, prefill, decode, shares):
    blueprint = draw(gpu_count, prefill, decode)
    assert [spec.engine.gpus for spec in blueprint.pools] == shares
    check_gpus(blueprint, gpus(gpu_count))


@pytest.mark.parametrize(
    ("gpu_count", "prefill", "decode"),
    [
        (1, {"gpus_per_worker": 1}, {}),
        (0, {"accelerator": "H100"}, {}),
        (2, {"gpus_per_worker": 0.6}, {"gpus_per_worker": 0.6, "min_replicas": 2}),
    ],
)
def test_too_few_gpus_are_refused(draw, gpu_count, prefill, decode):
    with pytest.raises(SetupError, match=rf"need {gpu_count + 1} GPU\(s\)"):
        check_gpus(draw(gpu_count, prefill, decode), gpus(gpu_count))


def test_fp8_is_refused_unless_some_gpu_has_it(draw):
    a100, l40s = Gpu(0, "A100", GIB, GIB, (8, 0)), Gpu(1, "L40S", GIB, GIB, (8, 9))
    check_gpus(draw(1), [a100])
    check_gpus(draw(2, quantization="fp8"), [a100, l40s])
    for blueprint in (draw(1, quantization="fp8"), draw(1, *2 * [{"kv_dtype": "fp8"}])):
        with pytest.raises(SetupError, match=r"pools\.prefill: .*capability 8\.0.*engine: .*vllm"):
            check_gpus(blueprint, [a100])


def test_a_worker_must_fit_its_share_of_the_free_memory(draw):
    check_memory(draw(2), gpus(2, free_gib=3), 64 * GIB)
    with pytest.raises(SetupError, match=r"pools\.prefill: a worker needs"):
        check_memory(draw(1), gpus(1, free_gib=3), 64 * GIB)


def test_a_pools_settings_win_over_its_roles(draw):
    prefill, decode = draw(2, {"max_context_tokens": 100}, {"step_tokens": 128}).pools
    assert (prefill.engine.max_context_tokens, decode.engine.max_context_tokens) == (100, 4096)
    assert prefill.engine.batching.step_tokens == 8192
    assert (decode.engine.batching.step_tokens, decode.engine.batching.max_sequences) == (128, 128)


@pytest.mark.model
def test_a_hub_model_is_pinned_to_a_commit():
    revision = resolve_model(SMOLLM, None).revision
    assert len(bytes.fromhex(revision)) == 20


@pytest.mark.parametrize(("visible", "indices"), [("1", [1]), ("GPU-aa,1", [0, 1]), ("", [])])
def test_gpus_are_those_that_cuda_would_show(tmp_path, monkeypatch, visible, indices):
    listing = "0, GPU-aab, NVIDIA H100, 81559, 81000, 9.0\n1, GPU-bb, Tesla T4, 15360, 15000, [N/A]"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = [(gpu.index, gpu.compute_capability) for gpu in local_gpus()]
    assert found == [(index, [(9, 0), None][index]) for index in indices]
