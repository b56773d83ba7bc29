import pytest

from cluster.config.file import MAX_FILE_BYTES, override, parse_config, read_config
from cluster.config.schema import Config
from protocol.errors import SetupError

CLEAN = (
    "block_tokens: 64\nrevision: '1234'\nrouter:\n  port: 9000\npools:\n  decode: {role: decode}\n"
)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "baton.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("9000", '"9000"').replace("'1234'", "1234"),
        CLEAN + "sim:\ntransfer: {}\nserved_name: null\n",
        CLEAN.replace(" {role: decode}", ""),
        f"---\n# a comment\n{CLEAN}---\n",
        '{"block_tokens": 64, "revision": "1234", "router": {"port": 9000},'
        ' "pools": {"decode": {}}}',
        '{\n\t"block_tokens":\t64,\n\t"revision": "1234",\n\t"router": {\n\t\t"port": 9000\n\t},\n'
        '\t"pools": {"decode": {}}\n}',
    ],
)
def test_a_file_loads_however_it_was_saved(read, content):
    config = read(content)
    assert config == read(CLEAN)
    assert (config.block_tokens, config.router.port, list(config.pools)) == (64, 9000, ["decode"])


def test_a_character_that_json_escapes_as_a_surrogate_pair_is_one_character(read):
    assert read(r'{"served_name": "\ud83e\udd99"}').served_name == "\N{LLAMA}"


def test_an_empty_file_is_the_defaults(read):
    assert read("") == read("pools:\n") == read("pools: {}\n") == Config()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("router: {prot: 1}", "unknown key 'router.prot'; did you mean 'port'?"),
        ("pools: {a: {role: decode, min_replica: 1}}", "'pools.a.min_replica'; did you mean"),
        ("port: 1", "unknown key 'port'; it belongs at router.port"),
        ("min_replicas: 2", "it belongs at router.min_replicas or at pools.NAME.min_replicas"),
        ("pools: {decode: {dtype: float32}}", "it belongs at the top level, as dtype"),
        ("slo.ttft_ms: 1", "it belongs at slo.ttft_ms"),
        ("max-num-seqs: 8", "it belongs at pools.NAME.max_sequences"),
        ("max_model_len: 8", "did you mean 'max_context_tokens'?"),
        ("zzz: 1", "known: model, revision"),
        ("engine: tgi", "engine is 'tgi', but must be one of: auto, builtin, sim, trtllm, vllm"),
        ("router: {port: 70000}", "router.port: Expected `int` <= 65535"),
        ("pools: {a: {role: decode, min_replicas: -1}}", "pools.a.min_replicas: Expected"),
        ("pools: {a: }", "pools.a: Object missing required field `role`"),
        ("pools: {'a b': {role: decode}}", "cannot be named 'a b'"),
        ("pools: {decode: {min_replicas: 0}}", "there is no worker"),
        ("pools: {decode: {min_replicas: 2, max_replicas: 1}}", "pools.decode.max_replicas"),
        ("block_tokens: 33", "power of two"),
        ("model: a\nmodel: b", "line 2: the key 'model' is given twice"),
        (
            "router:\n\tport: 1",
            r"line 2: invalid YAML at the end of 'router:\n\t': found character '\t'",
        ),
        ("pools: {decode: {labels: {fast: on}}}", "pools.decode.labels.fast must be text"),
        ("```yaml\nmodel: a\n```", "line 1: invalid YAML at the end of '`': found character '`'"),
        (
            b"model:\xc2\xa0a\nengine: sim",
            r"line 2: invalid YAML at the end of 'model:\xa0a\nengine:'",
        ),
        ("model: a\n---\nmodel: b", "2 YAML documents"),
        ("- a", "must be a mapping"),
        ("model: !!python/name:os.system", "line 1"),
        (b"model: caf\xe9", "not UTF-8"),
        (b"engine: sim\r\nmodel: caf\xe9\r\n", "line 2: this line is not UTF-8"),
        ("engine: sim\nmodel: a\x07", "line 2: YAML does not allow the control character U+0007"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "over 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named_in_one_line(read, content, cause):
    with pytest.raises(SetupError) as error:
        read(content)
    assert cause in str(error.value)
    assert "baton.yaml" in str(error.value)
    assert "\n" not in str(error.value)


def test_flags_win_over_the_file():
    config = parse_config(
        {
            "model": "a",
            "revision": "abc",
            "engine": "sim",
            "router": {"port": 1, "policy": "round_robin"},
            "pools": {"wide": {"role": "decode", "kv_cache_tokens": 64}},
        }
    )
    flagged = override(
        config, {"model": "b", "engine": None}, {"port": 2}, {"prefill": 2, "decode": 3}
    )
    assert (flagged.model, flagged.revision, flagged.engine) == ("b", None, "sim")
    assert (flagged.router.port, flagged.router.policy) == (2, "round_robin")
    assert {name: pool.min_replicas for name, pool in flagged.pools.items()} == {
        "wide": 3,
        "prefill": 2,
    }
    assert flagged.pools["wide"].kv_cache_tokens == 64


def test_a_count_flag_needs_one_pool_of_its_role():
    config = parse_config({"pools": {"a": {"role": "decode"}, "b": {"role": "decode"}}})
    with pytest.raises(SetupError, match="cannot tell which pool"):
        override(config, {}, {}, {"decode": 2})


def test_an_anchor_may_be_used_again_but_not_inside_itself(tmp_path):
    (path := tmp_path / "baton.yaml").write_text("pools: {prefill: &p {labels: {}}, decode: *p}")
    assert len(read_config(path).pools) == 2
    path.write_text("deploy:\n  head: {overrides: &a {b: *a}}")
    with pytest.raises(SetupError, match="line 2: an anchor refers to itself"):
        read_config(path)
