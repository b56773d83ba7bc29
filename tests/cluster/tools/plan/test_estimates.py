"""Profiles estimated from data sheets, and the choice among the workers that they describe."""

import json

import pytest

from benchmarks import llama_8b, llama_70b, qwen3_moe
from benchmarks.estimate_accuracy import H100_RESULTS, estimate, step_ms
from benchmarks.held_out_shapes import SHAPES, STEPS
from cluster.cli.plan import _model_and_gpus
from cluster.config.file import parse_config
from cluster.config.profiles import read_profile
from cluster.tools.plan.advice import Prices
from cluster.tools.plan.data_sheets import DATA_SHEETS, read_data_sheet
from cluster.tools.plan.gpu_search import screen
from cluster.tools.plan.planner import plan
from cluster.tools.plan.question import Question
from cluster.tools.plan.worker_choices import WorkerChoices
from cluster.tools.traffic.traffic import Load, Traffic
from cluster.tools.traffic.workloads import WORKLOADS, Workload
from protocol.errors import SetupError
from protocol.step_costs import attention_of
from worker.engines.paged.runner import StepWork

ONE_STREAM = StepWork(1, 100, 0, 0)
LONG_PROMPT = StepWork(0, 0, 8192, attention_of(0, 8192))


@pytest.fixture
def configured(tmp_path):
    def make(shape, **keys):
        return parse_config({"model": str(llama_8b.write_config(tmp_path, shape)), **keys})

    return make


def choose(config, gpu, degree=1, longest_tokens=4096):
    choices = WorkerChoices(config, longest_tokens)
    return choices.on(config.pools["decode"], read_data_sheet(gpu), degree)


def test_the_estimate_of_the_fitted_shape_is_near_its_measured_profile(configured):
    profile = choose(configured(llama_8b.CONFIG), "h100").profile
    measured = read_profile("llama-3.1-8b-h100")
    for work in (ONE_STREAM, StepWork(256, 400_000, 0, 0), StepWork(0, 0, 64, 0), LONG_PROMPT):
        assert profile.step_s(work) == pytest.approx(measured.step_s(work), rel=0.05)
    assert profile.kv_cache_tokens == pytest.approx(measured.kv_cache_tokens, rel=0.05)
    assert (profile.source, profile.kv_bytes_per_token) == ("estimate", 131_072)


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_that_were_not_fitted_are_within_15_percent_of_an_h100s_steps(shape):
    measured_ms = json.loads(H100_RESULTS.read_text())["held_out_step_ms"][shape]
    profile = estimate(SHAPES[shape], "H100", fp8=True)
    estimated_ms = {name: step_ms(profile, parts) for name, parts in STEPS.items()}
    assert estimated_ms == pytest.approx(measured_ms, rel=0.15)


def test_fp8_nearly_halves_a_step_and_the_kv(configured):
    wide = choose(configured(llama_8b.CONFIG), "H100").profile
    pools = {"decode": {"kv_dtype": "fp8"}}
    narrow = choose(configured(llama_8b.CONFIG, quantization="fp8", pools=pools), "H100").profile
    assert 0.5 < narrow.step_s(ONE_STREAM) / wide.step_s(ONE_STREAM) < 0.65
    assert narrow.kv_bytes_per_token * 2 == wide.kv_bytes_per_token


def test_a_step_reads_only_the_experts_that_it_touches(configured):
    profile = choose(configured(qwen3_moe.CONFIG), "H200").profile
    all_weights_s = 2 * 30e9 / 4800e9
    assert profile.step_s(ONE_STREAM) < all_weights_s / 3
    assert all_weights_s < profile.step_s(StepWork(128, 0, 0, 0)) < 1.5 * all_weights_s
    assert profile.expert_fraction == 8 / 128


def test_builtin_is_estimated_to_read_a_shared_prefix_once(configured):
    def shares(shape, **keys):
        return choose(configured(shape, **keys), "H100").profile.shares_prefixes

    windowed = {"model_type": "mistral", "architectures": None, "sliding_window": 4096}
    assert shares(llama_8b.CONFIG, engine="builtin")
    assert not shares(llama_8b.CONFIG | windowed, engine="builtin")
    assert not shares(llama_8b.CONFIG, engine="trtllm")
    assert not shares(llama_8b.CONFIG)


def test_tensor_parallelism_gains_less_than_its_degree_and_least_over_pcie(configured, tmp_path):
    (sheet := tmp_path / "pcie.yaml").write_text(
        "{name: X1, memory_gib: 79.2, memory_gb_per_s: 3350, bf16_tflops: 989, fp8_tflops: 1979}"
    )
    config = configured(llama_70b.CONFIG)
    one, four, pcie = (
        choose(config, gpu, degree).profile.step_s(LONG_PROMPT)
        for gpu, degree in (("H100", 1), ("H100", 4), (str(sheet), 4))
    )
    assert 2.5 < one / four < 3.6
    assert pcie > 3 * four


@pytest.mark.parametrize(
    ("keys", "gpu", "degree", "cause"),
    [
        ({}, "L40S", 1, "has 44.4 GiB, but needs 67.7 GiB for weights"),
        ({"max_context_tokens": 131_072}, "H100", 1, "20.0 GiB for the KV of 131,072 tokens"),
        ({}, "A100", 4, "the A100 has no FP8"),
        ({}, "H100", 3, "64 attention heads and 8 KV heads cannot be divided among 3"),
        ({"engine": "builtin"}, "H100", 2, "uses one GPU for each worker"),
        ({"pools": {"decode": {"role": "auto"}}}, "H100", 2, "no engine supports"),
    ],
)
def test_a_worker_that_cannot_run_says_why(configured, keys, gpu, degree, cause):
    choice = choose(configured(llama_70b.CONFIG, **keys), gpu, degree)
    assert choice.profile is None
    assert cause in choice.refusal


@pytest.mark.parametrize(("needed", "allowed"), [(4352, 32_768), (33_000, 33_792)])
def test_a_context_that_does_not_fit_is_cut_to_one_that_does(configured, needed, allowed):
    choice = choose(configured(llama_70b.CONFIG), "H100", longest_tokens=needed)
    assert choice.pool.max_context_tokens == allowed < choice.profile.kv_cache_tokens


def test_a_model_that_fits_nowhere_gets_no_recommendation(configured):
    traffic, gpu_types = Traffic(Workload(100, 5)), [DATA_SHEETS["L4"]]
    report = plan(Question(configured(llama_70b.CONFIG), traffic, Load(1), 2, gpu_types=gpu_types))
    assert (report.details["recommended"], report.runs) == (None, [])
    assert "cannot run on these GPUs" in report.conclusion
    assert [note[:20] for note in report.notes] == ["L4 TP1: cannot run, ", "L4 TP2: cannot run, "]


def test_the_search_tries_each_pair_of_gpus_and_gives_prompts_the_most(configured):
    config = configured(llama_70b.CONFIG, slo={"ttft_slowdown": 5, "tpot_ms": 50})
    gpu_types = [DATA_SHEETS["H100"], DATA_SHEETS["H200"]]
    prices = Prices.of_gpus(gpu_types, [])
    question = Question(
        config, Traffic(WORKLOADS["long"]), None, 8, prices=prices, gpu_types=gpu_types
    )
    _, candidates = screen(WorkerChoices(config, 33_024), question, 8)
    kinds = {(f.prefill and f.prefill.accelerator, f.decode.accelerator) for f, _ in candidates}
    assert len(kinds) == 6
    for family, count in candidates:
        config = family.layout(count).config
        gpus = {
            name: pool.min_replicas * pool.tensor_parallel for name, pool in config.pools.items()
        }
        assert sum(gpus.values()) <= 8
        assert gpus.get("prefill", 8) >= 4
        spans_gpus = any(pool.tensor_parallel > 1 for pool in config.pools.values())
        assert config.engine == ("trtllm" if spans_gpus else "auto")


def test_an_unknown_gpu_lists_the_known_ones_and_a_file_is_checked(tmp_path):
    with pytest.raises(SetupError, match=r"A100, L4, L40S, H100, H200, B200\. To add another"):
        read_data_sheet("H900")
    (path := tmp_path / "gpu.yaml").write_text(
        "{name: X1, memory_gib: 80000000000, memory_gb_per_s: 3000, bf16_tflops: 900}"
    )
    with pytest.raises(SetupError, match=r"gpu\.yaml: .*memory_gib"):
        read_data_sheet(str(path))


@pytest.mark.parametrize("words", [["A10G"], ["A10G", "a/model"], ["a/model", "H200,A10G"]])
def test_an_unknown_gpu_after_the_first_is_not_taken_for_the_model(words):
    with pytest.raises(SetupError, match="the GPU 'A10G' is unknown"):
        _model_and_gpus(words[0], words[1:], ["H100"])


def test_a_models_folder_may_be_named_like_a_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "l70b").mkdir()
    llama_8b.write_config(tmp_path / "l70b", llama_70b.CONFIG)
    model, gpus = _model_and_gpus("l4,L40S", ["l70b"], ["H100"])
    assert (model, [each.name for each in gpus]) == ("l70b", ["H100", "L4", "L40S"])


def test_what_cannot_be_estimated_is_refused_by_name(configured):
    with pytest.raises(SetupError, match=r"cannot be estimated.*'mamba'.*baton profile"):
        choose(configured(llama_8b.CONFIG | {"model_type": "mamba"}), "H100")
    with pytest.raises(SetupError, match="cannot be estimated with kv_dtype: nvfp4"):
        choose(configured(llama_8b.CONFIG, pools={"decode": {"kv_dtype": "nvfp4"}}), "B200")
