"""A live split cluster whose `sim` workers say what the test has scripted, in place of a model.

SmolLM2-135M calls no tool of its own accord, and Codex cannot force a call. Only the choice of each
token is replaced: the template, the hand-off of KV, the parser and the API are the real ones.
"""

import json
import os

from tests.manual.pages import ROOT
from tests.support.cluster import run_cluster
from tests.support.dialect_models import save_dialect_model

MODEL = "scripted"
# Enough for an agent's prompt, although this tokeniser has a token for nearly every character.
_CONTEXT_TOKENS = 131_072
# Python runs this as each process starts. Ray's replicas are its `default_worker.py`.
_SITECUSTOMIZE = """\
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from pathlib import Path
    from tests.clients.scripted_workers import follow_script
    follow_script(Path(__file__).parent)
"""


def save_scripted_model(folder, script):
    """`script` lists pairs of a cue and a reply. The last whose cue is in the prompt is said."""
    save_dialect_model(folder, "hermes")
    config = json.loads((folder / "config.json").read_text())
    config["max_position_embeddings"] = _CONTEXT_TOKENS
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "script.json").write_text(json.dumps(script))
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return folder


def run_scripted_cluster(folder, script, aliases):
    model = save_scripted_model(folder / "model", script)
    config = {
        "model": str(model),
        "served_name": MODEL,
        "engine": "sim",
        "max_context_tokens": _CONTEXT_TOKENS,
        "router": {"split": "always"},
        "api": {"model_aliases": aliases},
    }
    return run_cluster(folder, config, env={"PYTHONPATH": f"{model}{os.pathsep}{ROOT}"})
