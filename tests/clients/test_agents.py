"""Anthropic's SDK and the Codex CLI, unmodified, in tool loops against live split clusters."""

import json
import urllib.request

import pytest

from tests.clients.codex import run_codex
from tests.clients.scripted_cluster import MODEL, run_scripted_cluster
from tests.clients.test_clients import BIN, CONFIG, HERE, KEY, run
from tests.support.cluster import run_cluster
from tests.support.smollm import SMOLLM, smollm_folder

pytestmark = [pytest.mark.clients, pytest.mark.isolated, pytest.mark.timeout(900)]

# Codex offers its patch tool, which is a custom tool, only to a model whose name it knows.
KNOWN_TO_CODEX = "gpt-5.5"
PATCH = '*** Begin Patch\n*** Add File: log.txt\n+Left "Cork" at noon\n*** End Patch\n'


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


# A cue that comes from a tool's output shows that the client ran the tool and sent the output back.
SCRIPT = [
    ("When can I sail?", "<think>I need the tide.</think>" + call("tide", port="Cork")),
    ("high water in Cork is at noon", "Sail at noon."),
    ("Read my note", "<think>It is a file.</think>" + call("exec_command", cmd="cat note.txt")),
    ("berth 4417", call("goals__get_goal")),
    ('"goal":null', "It names a berth."),
    ("Say that again", "A berth."),
    ("Write up the log", call("apply_patch", input=PATCH)),
    ("A log.txt", "The log is written."),
]


@pytest.fixture
def weights():
    """As a fixture it also runs outside the namespace, where the model can be downloaded."""
    smollm_folder(weights=True)


def check_that_requests_were_split(cluster, *routes):
    with urllib.request.urlopen(f"{cluster.url}/metrics") as response:
        metrics = response.read().decode()
    assert all(f'outcome="ok",route="{route}"' in metrics for route in routes)
    assert 'outcome="failed"' not in metrics
    assert cluster.get("/v1/cluster/activity")["hand_offs"]


def check_codex(folder, url):
    def said(model, *arguments):
        items = run_codex(folder, url, model, *arguments)
        return [item["text"] for item in items if item["type"] == "agent_message"]

    (folder / "work").mkdir()
    (folder / "work" / "note.txt").write_text("berth 4417\n")
    assert said(MODEL, "Read my note") == ["It names a berth."]
    assert said(MODEL, "resume", "--last", "Say that again") == ["A berth."]
    assert said(KNOWN_TO_CODEX, "Write up the log") == ["The log is written."]
    assert (folder / "work" / "log.txt").read_text() == 'Left "Cork" at noon\n'


@pytest.mark.usefixtures("weights")
def test_anthropics_sdk_with_the_real_model(tmp_path):
    with run_cluster(tmp_path, CONFIG) as cluster:
        run(tmp_path, BIN / "python", HERE / "with_anthropic.py", cluster.url, KEY, SMOLLM)
        check_that_requests_were_split(cluster, "/v1/messages")


def test_codex_and_anthropics_tool_runner_with_scripted_workers(tmp_path):
    with run_scripted_cluster(tmp_path, SCRIPT, [KNOWN_TO_CODEX]) as cluster:
        run(tmp_path, BIN / "python", HERE / "with_anthropic_runner.py", cluster.url, MODEL)
        check_codex(tmp_path, cluster.url)
        check_that_requests_were_split(cluster, "/v1/messages", "/v1/responses")
