import pytest

from cluster.config.file import parse_config
from cluster.tools.doctor.bug_report import bug_report
from cluster.tools.doctor.report import run_doctor_with_smoke
from protocol.errors import SetupError
from worker.engines.finding import Finding

DIGEST = "5e" * 32
VARIABLES = {
    "HF_TOKEN": "first-private",
    "WEB": "second-private, third-private",
    "VLLM_API_KEY": "fourth-private",
    "AWS_SECRET_ACCESS_KEY": "fifth-private",
    "UCX_TLS": "cuda_ipc,tcp",
    "TOKENIZERS_PARALLELISM": "cuda_ipc",
}


def test_the_report_has_the_facts_and_no_secret(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    arguments = {"hf_token": "sixth-private", "max_num_tokens": 4321, "store": {"password": "pw9"}}
    config = parse_config(
        {
            "tenants": [{"name": "a-customer", "api_key_env": "WEB", "api_key_sha256": DIGEST}],
            "pools": {"decode": {"engine_args": arguments}},
        }
    )
    log = f"""first-private second-private third-private fourth-private fifth-private {DIGEST}
    arguments: sixth-private, {{'api_key': 'of-a-library-private'}}, auth_token=long-and-private
    Authorization: Bearer private-too, http://user:private@127.0.0.1/x, hf_private{"a" * 30}
    the transfer timed out"""
    findings = [Finding("fail", "start", "401 for first-private")]
    report = bug_report(config, findings, {"chat": log})
    for secret in ("private", "pw9", DIGEST, "a-customer"):
        assert secret not in report
    for fact in ("fail start: 401", "max_num_tokens: 4321", "UCX_TLS: cuda_ipc,tcp", "timed out"):
        assert fact in report


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("redis://user:p@ssword@127.0.0.1/0", "redis://[redacted]@127.0.0.1/0"),
        ("Authorization: Basic dXNlcjpwdw==", "Authorization: Basic [redacted]"),
        ("it was given a7,Qx9,z2", "it was given [redacted]"),
        ("it was given open-sesame", "it was given [redacted]"),
    ],
)
def test_a_password_is_masked_whole(monkeypatch, line, shown):
    monkeypatch.setenv("BATON_SIGNING_PASSWORD", "a7,Qx9,z2")
    monkeypatch.setenv("PGPASSWORD", "open-sesame")
    assert bug_report(parse_config({}), [], {"chat": line}).endswith(f"\n{shown}\n")


def test_a_long_log_keeps_its_two_ends():
    log = "\n".join(f"line {number}." for number in range(10_000))
    report = bug_report(parse_config({}), [], {"chat": log})
    assert "line 199.\n(9,400 lines are left out)\nline 9600." in report


def test_an_existing_file_is_kept_and_nothing_starts(tmp_path):
    (tmp_path / "baton.yaml").write_text("mine")
    with pytest.raises(SetupError, match=r"cannot write the report .*: File exists"):
        run_doctor_with_smoke(parse_config({}), tmp_path / "baton.yaml", 1)
    assert (tmp_path / "baton.yaml").read_text() == "mine"
