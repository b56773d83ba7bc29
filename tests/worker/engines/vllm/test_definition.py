"""What is decided about a `vllm` pool before any worker starts."""

import pytest

from cluster.config.blueprint import draw_blueprint
from cluster.config.file import parse_config
from cluster.config.preflight import check_blueprint, check_engines_installed
from protocol.errors import SetupError
from tests.support.word_model import save_weightless_model
from worker.engines.vllm.definition import VllmDefinition

GEMMA = {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2"}
BERT = {"architectures": ["BertForMaskedLM"], "model_type": "bert"}
EXPERTS = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


def checked(model, gpu_count=8, **config):
    blueprint = draw_blueprint(parse_config({"model": str(model)} | config), gpu_count)
    check_blueprint(blueprint)
    return {spec.engine.name for spec in blueprint.pools}


@pytest.fixture
def is_installed(monkeypatch):
    return lambda answer: monkeypatch.setattr(VllmDefinition, "is_installed", lambda _: answer)


def test_a_missing_library_says_how_to_install_it(is_installed, tmp_path):
    is_installed(False)
    with pytest.raises(SetupError, match=r"pip install 'baton-serve\[vllm\]'"):
        check_engines_installed(parse_config({"engine": "vllm"}))
    with pytest.raises(SetupError, match=r"trtllm or vllm runs .* 'baton-serve\[vllm\]'"):
        checked(save_weightless_model(tmp_path, **GEMMA))


@pytest.mark.parametrize(
    ("model", "pool", "engine"),
    [
        ({}, {}, "builtin"),
        (GEMMA, {}, "vllm"),
        ({}, {"tensor_parallel": 2}, "vllm"),
        (EXPERTS, {}, "builtin"),
        (EXPERTS | {"hidden_act": "gelu"}, {}, "vllm"),
    ],
)
def test_auto_takes_vllm_where_builtin_cannot_serve(is_installed, tmp_path, model, pool, engine):
    is_installed(True)
    assert checked(save_weightless_model(tmp_path, **model), pools={"decode": pool}) == {engine}


@pytest.mark.parametrize("engine", ["auto", "builtin", "sim", "trtllm", "vllm"])
def test_a_model_that_generates_no_text_is_refused(is_installed, tmp_path, engine):
    is_installed(True)
    with pytest.raises(SetupError, match="BertForMaskedLM generates no text"):
        checked(save_weightless_model(tmp_path, **BERT), engine=engine)


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ({"engine_args": {"kv_transfer_config": {"kv_role": "kv_both"}}}, "kv_role is not allowed"),
        ({"engine_args": {"kv_events_config": {}}}, "kv_events_config is not allowed"),
        (
            {
                "engine_args": {
                    "kv_transfer_config": {"kv_connector_extra_config": {"backends": []}}
                }
            },
            "backends is not allowed: set transfer.backend",
        ),
        ({"engine_args": {"kv_transfer_config": 1}}, "must be a mapping"),
        ({"pipeline_parallel": 2}, "cannot transfer KV with pipeline_parallel"),
        ({"kv_dtype": "fp8"}, "kv_dtype differs"),
        ({"gpus_per_worker": 0.5}, "needs kv_cache_tokens"),
        ({"host_kv_cache_gib": 1}, "host_kv_cache_gib needs engine: builtin or"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(word_model, pool, message):
    with pytest.raises(SetupError, match=message):
        checked(word_model, engine="vllm", pools={"prefill": {}, "decode": pool})
