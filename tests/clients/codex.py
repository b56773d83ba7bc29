"""Runs the Codex CLI, unmodified, with the provider that the manual gives and no telemetry."""

import json
import os
import subprocess
from pathlib import Path

from tests.manual.pages import code_blocks

CODEX = Path(__file__).parents[2] / ".venv-clients" / "node_modules" / ".bin" / "codex"
_NO_LOOK_UPS = [
    "analytics.enabled=false",
    "feedback.enabled=false",
    'otel.metrics_exporter="none"',
    "check_for_update_on_startup=false",
]


def run_codex(folder, url, model, *arguments):
    """Works in `folder`/work, and returns the items that it completed."""
    home, work = folder / "codex-home", folder / "work"
    home.mkdir(exist_ok=True)
    (config,) = code_blocks("docs/api.md", "toml")
    (home / "config.toml").write_text(config.replace("http://127.0.0.1:8000", url))
    command = [CODEX, "exec", "--json", "--skip-git-repo-check", "--model", model]
    command += ["--sandbox", "workspace-write", *(f"--config={each}" for each in _NO_LOOK_UPS)]
    done = subprocess.run(
        [*command, *arguments],
        cwd=work,
        env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    events = [json.loads(line) for line in done.stdout.splitlines()]
    return [event["item"] for event in events if event["type"] == "item.completed"]
