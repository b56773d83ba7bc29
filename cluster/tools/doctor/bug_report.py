"""The file that `baton doctor --smoke` writes, for attaching to a bug report."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from importlib import metadata

import yaml

from cluster.config.parts import stated
from cluster.config.schema import Config
from cluster.tools.doctor.redaction import Redactor
from worker.engines.finding import Finding

# They describe the user's clients and network, and have no bearing on a smoke test.
_OMITTED_SECTIONS = ("tenants", "deploy", "tls", "router", "telemetry", "chat_template")
_SHOWN_VARIABLES = (
    *("CUDA_", "NCCL_", "NIXL_", "UCX_", "OMPI_", "OPAL_", "PMIX_", "PRTE_"),
    *("TLLM_", "TRTLLM_", "VLLM_", "LD_LIBRARY_PATH", "LD_PRELOAD"),
)
# The cause of a failed start is near the top of a log, and that of a failed check near the end.
_FIRST_LINES, _LAST_LINES = 200, 400
_LINE_CHARS = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def bug_report(config: Config, findings: Sequence[Finding], logs: Mapping[str, str]) -> str:
    """Plain text. `logs` has what each model's cluster printed, by the model's name."""
    redactor = Redactor(config, os.environ)
    shown = {name: text for name, text in os.environ.items() if name.startswith(_SHOWN_VARIABLES)}
    sections = {
        "Baton": f"{metadata.version('baton-serve')} on {platform.platform()}",
        "Checks": "\n".join(map(str, findings)),
        "Configuration": yaml.safe_dump(redactor.document(_shown_settings(config))),
        "Environment": yaml.safe_dump(redactor.document(shown)),
    }
    sections = {title: redactor.text(text) for title, text in sections.items()}
    for name, log in logs.items():
        # Before it is shortened, which could cut a secret in two.
        text = redactor.text(_COLOUR.sub("", log))
        sections[redactor.text(f"Log of {name}")] = _shortened(text)
    return "\n".join(f"== {title} ==\n{text.rstrip()}\n" for title, text in sections.items())


def _shown_settings(config: Config) -> dict[str, object]:
    return {
        name: {key: value for key, value in stated(model).items() if key not in _OMITTED_SECTIONS}
        for name, model in config.by_model().items()
    }


def _shortened(log: str) -> str:
    lines = [line[:_LINE_CHARS] for line in log.splitlines()]
    if (omitted := len(lines) - _FIRST_LINES - _LAST_LINES) > 0:
        lines[_FIRST_LINES:-_LAST_LINES] = [f"({omitted:,} lines are left out)"]
    return "\n".join(lines)
