from hashlib import sha256
from unittest import mock

import pytest
from typer.testing import CliRunner

from cluster.cli.app import app
from cluster.config.flags import Flags, token_count
from protocol.errors import SetupError

FILE = """
model: org/model
revision: abc
tenants: [{name: team.a, api_key_env: KEY_A}]
pools: {prefill: {}, decode: {adapters: {v1.5: ./old}}}
"""


@pytest.fixture
def assign(tmp_path):
    (path := tmp_path / "baton.yaml").write_text(FILE)
    return lambda *assignments: Flags(assignments=assignments).read(path)


@pytest.mark.heavy
def test_vllms_flags_set_their_keys():
    flags = (
        "serve org/model --served-model-name a --served-model-name b --max-model-len 8K "
        "--dtype half -q fp8 --kv-cache-dtype fp8_e4m3 --revision r1 -tp 2 "
        "--gpu_memory_utilization=0.8 --api-key secret --set pools.decode.kv_dtype=auto"
    )
    with mock.patch("cluster.embedded.launcher.serve") as serve:
        CliRunner().invoke(app, flags.split(), catch_exceptions=False)
    config = serve.call_args.args[0]
    assert (config.served_name, config.api.model_aliases, config.revision) == ("a", ("b",), "r1")
    assert (config.max_context_tokens, config.dtype, config.quantization) == (
        8192,
        "float16",
        "fp8",
    )
    assert [(pool.kv_dtype, pool.tensor_parallel) for pool in config.pools.values()] == [
        ("fp8", 2),
        ("auto", 2),
    ]
    assert {pool.gpu_memory_utilization for pool in config.pools.values()} == {0.8}
    [tenant] = config.tenants
    assert (tenant.admin, tenant.key_digests) == (True, (sha256(b"secret").hexdigest(),))
    assert "secret'" not in repr(config)


def test_another_flag_of_vllms_is_answered_with_its_key():
    result = CliRunner().invoke(app, ["serve", "--max-num-seqs=4"], env={"COLUMNS": "200"})
    assert (result.exit_code, "'pools.*.max_sequences=VALUE'" in result.output) == (2, True)


def test_flags_about_pools_reach_the_pools_of_every_model(tmp_path):
    (path := tmp_path / "baton.yaml").write_text("models: {a: {}, b: {pools: {decode: {}}}}")
    pools = Flags(workers={"decode": 3}, every_pool={"kv_dtype": "fp8"}).read(path).all_pools()
    assert {name: (pool.min_replicas, pool.kv_dtype) for name, pool in pools.items()} == {
        "a-prefill": (1, "fp8"),
        "a-decode": (3, "fp8"),
        "b-decode": (3, "fp8"),
    }


def test_set_reaches_a_models_own_pools_and_keeps_the_rest_of_those_it_inherits(tmp_path):
    (path := tmp_path / "baton.yaml").write_text("models: {a: {}, b: {pools: {decode: {}}}, c: {}}")
    assignments = (
        "pools.*.max_sequences=8",
        "pools.*.labels={zone: x}",
        "pools.decode.labels.zone=y",
        "models.a.pools.decode.min_replicas=2",
    )
    pools = Flags(assignments=assignments).read(path).all_pools()
    assert {n: (p.min_replicas, p.max_sequences, p.labels["zone"]) for n, p in pools.items()} == {
        "a-prefill": (1, 8, "x"),
        "a-decode": (2, 8, "y"),
        "b-decode": (1, 8, "x"),
        "c-prefill": (1, 8, "x"),
        "c-decode": (1, 8, "y"),
    }


def test_set_reaches_any_key_and_takes_yaml(assign):
    config = assign(
        "slo.ttft_ms=500",
        "api.cors_origins=[http://localhost:3000]",
        "pools.*.max_sequences=8",
        "pools.long={role: decode}",
        "pools.prefill.speculation.method=ngram",
        "pools.decode.adapters.v1.5=./new=1",
        "tenants.team.a.priority=3",
        "tenants.0.admin=true",
        "router.host=::",
    )
    assert config.router.host == "::"
    assert (config.slo.ttft_ms, config.api.cors_origins) == (500, ("http://localhost:3000",))
    assert [pool.max_sequences for pool in config.pools.values()] == [8, 8, None]
    assert config.pools["prefill"].speculation.method == "ngram"
    assert config.pools["decode"].adapters == {"v1.5": "./new=1"}
    assert (config.tenants[0].priority, config.tenants[0].admin) == (3, True)


def test_an_empty_value_is_the_default_and_another_model_drops_the_revision(assign):
    assert assign("tenants=").tenants == []
    assert [assign(f"model={name}").revision for name in ("org/model", "other")] == ["abc", None]


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("slo.ttft_ms", "--set takes KEY=VALUE"),
        ("slo..ttft_ms=1", "--set takes KEY=VALUE"),
        ("ttft_ms=1", "it belongs at slo.ttft_ms"),
        ("router.port=high", "router.port: Expected `int`"),
        ("models.*.dtype=float16", "no entry for * to stand for"),
        ("router.port.x=1", "is a single value"),
        ("tenants.b.admin=true", "no entry with the name or the index 'b'"),
        ("api.model_aliases=[a", "--set api.model_aliases, line 1"),
    ],
)
def test_a_bad_assignment_is_refused_with_its_cause(assign, assignment, cause):
    with pytest.raises(SetupError) as error:
        assign(assignment)
    assert cause in str(error.value)


def test_lengths_are_read_as_vllm_reads_them():
    texts = ("100", "32k", "32K", "1.5k", "auto", None)
    assert [token_count("--n", each) for each in texts] == [100, 32000, 32768, 1500, None, None]
    for text in ("1.5", "k", "-2"):
        with pytest.raises(SetupError, match="must be a number of tokens"):
            token_count("--n", text)
