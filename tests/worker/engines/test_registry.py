"""An engine that the rest of Baton has never heard of needs only a line in the registry."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from cluster.autoscaling.budget import worker_gpus
from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.config.preflight import check_blueprint, check_engines_installed, check_memory
from cluster.hardware import Gpu
from cluster.tools.doctor.report import examine
from cluster.tools.profiler import measure_profile
from protocol.errors import SetupError
from worker.engines.definition import Dependency, EngineDefinition
from worker.engines.finding import Finding
from worker.engines.paged.engine import PagedEngine
from worker.engines.registry import ENGINES, all_engines, required_engine, resolve_engine
from worker.engines.sim.runner import SimRunner
from worker.settings import ENGINE_OPTIONS, Batching, PoolSettings

GIB = 1 << 30
ROOT = Path(__file__).parents[3]
GPUS = [Gpu(index, "GPU", 8 * GIB, 6 * GIB) for index in range(4)]


class ToyDefinition(EngineDefinition):
    options = frozenset({"tensor_parallel", "engine_args"})
    gpu_use = "required"
    needs_weights = False

    def create(self, spec, exchange):
        return PagedEngine(spec, exchange, SimRunner.for_spec(spec))

    def default_batching(self, role_default, gpus):
        return Batching(step_tokens=256, max_sequences=4)

    def least_memory_bytes(self, spec, available_bytes):
        if available_bytes < 5 * GIB:
            raise SetupError("a toy needs 5 GiB")
        return 5 * GIB

    def check_pool(self, spec):
        if spec.pool.engine_args.get("colour") == "plaid":
            raise SetupError("engine_args.colour cannot be plaid")

    def pairing_fault(self, ours, theirs):
        return "colours differ" if ours.pool.engine_args != theirs.pool.engine_args else None

    def diagnose_installation(self):
        yield Finding("warn", "toy", "its batteries are low", "charge them")

    def diagnose_pool(self, topic, spec, free_gpu_bytes):
        yield Finding("ok", topic, f"{spec.gpus:g} of {len(free_gpu_bytes)} GPUs")


@pytest.fixture
def toy_config(word_model, monkeypatch):
    monkeypatch.setitem(ENGINES, "toy", f"{__name__}:ToyDefinition")

    def toy_config(prefill=None, decode=None, **keys):
        document = {"model": str(word_model), "engine": "toy", "transfer": {"transport": "grpc"}}
        return parse_config(document | {"pools": {"prefill": prefill, "decode": decode}} | keys)

    return toy_config


def test_a_registered_engine_is_among_the_choices(toy_config):
    choices = "must be one of: auto, builtin, sim, toy, trtllm, vllm"
    with pytest.raises(SetupError, match=f"^pools.decode.engine is 'tyo', but {choices}$"):
        toy_config(decode={"engine": "tyo"})


def test_the_blueprint_takes_the_engines_defaults(toy_config):
    config = toy_config(decode={"tensor_parallel": 2, "max_sequences": 9})
    blueprint = draw_blueprint(config, len(GPUS))
    check_blueprint(blueprint)
    assert [(s.engine.name, s.engine.gpus, s.engine.batching) for s in blueprint.pools] == [
        ("toy", 1, Batching(256, 4)),
        ("toy", 2, Batching(256, 9)),
    ]
    assert not blueprint.needs_weights
    assert worker_gpus(config, config.pools["decode"]) == 2


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (
            {"kv_dtype": "fp8"},
            "kv_dtype: fp8 needs engine: builtin or trtllm or vllm, but .* is toy",
        ),
        ({"engine": "sim", "tensor_parallel": 2}, "tensor_parallel needs engine: toy or trtllm"),
        ({"engine": "builtin", "gpus_per_worker": 2}, "above 1 needs engine: toy or trtllm"),
        ({"engine_args": {"colour": "plaid"}}, "^pools.decode: engine_args.colour cannot be"),
        ({"engine_args": {"colour": "red"}}, "prefill and decode cannot exchange KV: colours"),
        ({"step_tokens": 8, "max_sequences": 9}, r"max_sequences \(9\) is above step_tokens"),
        ({"max_context_tokens": 5000}, r"^pools.decode: max_context_tokens \(5000\) .* 4096"),
    ],
)
def test_a_pool_that_cannot_work_is_refused_before_the_start(toy_config, decode, message):
    with pytest.raises(SetupError, match=message):
        check_blueprint(draw_blueprint(toy_config(decode=decode), len(GPUS)))


def test_quantization_is_refused_unless_the_engine_does_it(toy_config, monkeypatch):
    monkeypatch.setattr(ToyDefinition, "needs_weights", True)
    with pytest.raises(SetupError, match="quantization needs engine: builtin or vllm; give toy"):
        draw_blueprint(toy_config(quantization="fp8"), len(GPUS))


def test_the_engines_size_estimate_is_held_against_the_machine(toy_config):
    on_half_a_gpu = draw_blueprint(toy_config(decode={"gpus_per_worker": 0.5}), len(GPUS))
    with pytest.raises(SetupError, match=r"^pools\.decode: a toy needs 5 GiB"):
        check_memory(on_half_a_gpu, GPUS, 64 * GIB)
    on_the_cpu = draw_blueprint(toy_config({"gpus_per_worker": 0}, {"gpus_per_worker": 0}), 0)
    with pytest.raises(SetupError, match=r"Ray and the workers need 11\.5 GiB"):
        check_memory(on_the_cpu, [], 8 * GIB)


def test_a_missing_library_is_named_and_auto_passes_over_it(toy_config, monkeypatch):
    monkeypatch.setattr(ToyDefinition, "is_auto_candidate", True)
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    monkeypatch.setattr("worker.engines.registry.ENGINES", {"toy": ENGINES["toy"]} | ENGINES)
    assert [resolve_engine("auto", gpu).name for gpu in (True, False)] == ["toy", "builtin"]
    missing = Dependency("ToyLib", "toy-lib", "no_such_toy_lib", "pip install toy-lib")
    monkeypatch.setattr(ToyDefinition, "dependency", missing)
    assert resolve_engine("auto", has_gpu=True).name == "builtin"
    with pytest.raises(SetupError, match=r"engine toy needs ToyLib, .* pip install toy-lib"):
        check_engines_installed(toy_config())


def test_the_doctor_reports_the_engines_findings(toy_config):
    findings = examine(toy_config(decode={"tensor_parallel": 2}), GPUS)
    found = [(each.topic, each.detail) for each in findings]
    assert found.count(("toy", "its batteries are low")) == 1
    assert found[-2:] == [("pools.prefill", "1 of 4 GPUs"), ("pools.decode", "2 of 4 GPUs")]


def test_a_worker_runs_the_engine(toy_config, monkeypatch):
    monkeypatch.setattr(ToyDefinition, "least_memory_bytes", lambda *_: None)
    config = toy_config(decode={"gpus_per_worker": 0}, sim={"step_ms": 1})
    assert measure_profile(config, "decode", lambda _: None).engine.startswith("toy,")


def test_auto_requires_only_what_the_pools_options_need():
    assert required_engine("auto", PoolSettings("decode", kv_dtype="fp8")).name == "builtin"
    assert required_engine("auto", PoolSettings("decode", kv_dtype="nvfp4")).name == "trtllm"


def test_engines_list_only_real_options_and_every_option_has_an_engine():
    assert {option for engine in all_engines() for option in engine.options} == ENGINE_OPTIONS


def imported_by(program):
    command = [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"]
    return set(subprocess.check_output(command, text=True, cwd=ROOT).split())


def test_definitions_import_neither_torch_nor_an_engines_library():
    imported = imported_by("from worker.engines.registry import all_engines; all_engines()")
    libraries = {engine.dependency.module for engine in all_engines() if engine.dependency}
    assert not imported & {"torch", "triton", "transformers", "nixl", "ray", *libraries}


def test_the_commands_help_loads_no_definition():
    assert not imported_by("import cluster.cli.app") & {"worker.engines.definition", "grpc"}


def test_only_the_planner_names_an_engine():
    named = {
        (path.relative_to(ROOT).parts[:3], node.value)
        for path in [*(ROOT / "cluster").rglob("*.py"), *(ROOT / "worker").glob("*.py")]
        for compared in ast.walk(ast.parse(path.read_text()))
        if isinstance(compared, ast.Compare | ast.MatchValue | ast.keyword)
        for node in ast.walk(compared)
        if isinstance(node, ast.Constant) and node.value in ENGINES
    }
    assert named == {(("cluster", "tools", "plan"), "sim")}
