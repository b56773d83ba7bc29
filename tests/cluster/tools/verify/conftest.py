import asyncio
import json

import pytest
import pytest_asyncio
from typer.testing import CliRunner

from cluster.cli.app import app
from protocol.model import load_tokenizer
from tests.cluster.tools.verify.checkpoints import noise, save_altered
from tests.support.api_stack import ApiStack
from tests.support.dialect_models import save_dialect_model
from tests.support.tiny_models import save_tiny_model

ROWS = [
    {"prompt": "good day, river"},
    {"prompt": "the open land " * 6},
    {"messages": [{"role": "user", "content": "a good idea é"}]},
]


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Every id has a token of its own, so that a spelling names one."""
    folder = save_dialect_model(tmp_path_factory.mktemp("tiny"), "hermes")
    return save_tiny_model(folder, "qwen3", vocab_size=load_tokenizer(folder).get_vocab_size())


@pytest.fixture(scope="package")
def perturbed_model(model, tmp_path_factory):
    return save_altered(model, tmp_path_factory.mktemp("perturbed"), noise(0.1))


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def stack(model):
    async with ApiStack(model, "builtin") as stack:
        yield stack


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def perturbed(perturbed_model):
    async with ApiStack(perturbed_model, "builtin") as stack:
        yield stack


@pytest.fixture
def baton_verify(tmp_path):
    """Runs the command in a thread, while this loop serves it. `rows=None`: built-in prompts."""

    async def run(url, reference, *flags, rows=ROWS, env=None):
        line = ["verify", "--url", url, "--reference", reference, "--max-tokens", 12, *flags]
        if rows is not None:
            (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
            line += ["--prompts", path]
        result = await asyncio.to_thread(
            CliRunner().invoke, app, list(map(str, line)), env=env, catch_exceptions=False
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def report(baton_verify):
    async def run(*arguments, **options):
        result = await baton_verify(*arguments, "--json", **options)
        assert result.stdout, result.stderr
        findings = json.loads(result.stdout)
        assert result.exit_code == (0 if findings["passed"] else 1)
        return findings

    return run


@pytest.fixture
def complaint(baton_verify):
    async def run(*arguments, **options):
        result = await baton_verify(*arguments, **options)
        assert (result.exit_code, result.stdout) == (2, "")
        lines = result.stderr.splitlines()
        (line,) = [each for each in lines if not each.startswith("Loading")]
        return line

    return run
