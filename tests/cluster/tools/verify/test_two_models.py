"""The command with two models of one cluster."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from cluster.cli.app import app
from tests.support.api_stack import key_of
from tests.support.models_stack import ModelsStack, tenant

pytestmark = [pytest.mark.asyncio(loop_scope="package"), pytest.mark.heavy]


async def test_it_compares_a_canary_with_the_model_that_it_replaces(
    model, perturbed_model, tmp_path
):
    document = {
        "model": str(model),
        "engine": "builtin",
        "models": {
            "old": {"api": {"model_aliases": ["only-old"]}},
            "same": {},
            "changed": {"model": str(perturbed_model)},
        },
        # As in the manual, the split takes the old model's name, and an alias still reaches it.
        "traffic": {"either": {"old": 0.5, "same": 0.5}, "old": {"old": 0, "changed": 1}},
        "tenants": [tenant("ops")],
    }
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(f"day {n}" for n in range(8)))

    async def verify(*flags):
        line = [
            "verify",
            "--url",
            stack.url,
            "--prompts",
            str(prompts),
            "--max-tokens",
            "2",
            *flags,
        ]
        env = {"OPENAI_API_KEY": key_of("ops")}
        return await asyncio.to_thread(CliRunner().invoke, app, [*line, "--json"], env=env)

    async with ModelsStack(document) as stack:
        same = await verify("--model", "same", "--reference-model", "only-old")
        changed = await verify("--model", "changed", "--reference-model", "only-old")
        split = await verify("--model", "either", "--reference-model", "only-old")
        neither = await verify()
    assert (same.exit_code, changed.exit_code) == (0, 1), same.stderr
    assert json.loads(same.stdout)["reply_tokens"]["tokens"] == 16
    assert split.exit_code == neither.exit_code == 2
    assert "either is split between old and same" in split.stderr
    assert "give --reference, or --reference-model" in neither.stderr
