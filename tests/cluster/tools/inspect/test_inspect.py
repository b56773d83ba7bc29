import asyncio
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from cluster.cli.app import app
from protocol.errors import SetupError
from protocol.tokens import order_tokens
from tests.support.api_stack import HELLO, WEATHER, ApiStack
from tests.support.dialect_models import save_dialect_model
from tests.support.word_model import save_weightless_model
from worker.engines.registry import ENGINES

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
REPLY = f"<think>An idea.</think>Looking.{CALL}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_dialect_model(tmp_path_factory.mktemp("model"), "hermes")


@pytest.fixture
def run(tmp_path):
    def run(model, *flags, request=None, reply=None, encoding="utf-8"):
        arguments = ["inspect", str(model), *flags]
        for flag, text in (("request", request and json.dumps(request)), ("reply", reply)):
            if text is not None:
                (tmp_path / flag).write_text(text, encoding=encoding)
                arguments += [f"--{flag}", str(tmp_path / flag)]
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
        return json.loads(output) if "--json" in flags else output

    return run


def test_a_model_alone_shows_its_engines_and_formats(run, model):
    shown = run(model, "--json")
    assert list(shown) == ["engines", "tool_format", "reasoning_format", "prompt", "message"]
    assert shown["engines"].keys() == ENGINES.keys()
    assert shown["engines"]["builtin"] is shown["engines"]["sim"] is True
    assert list(shown.values())[1:] == ["hermes", "think", None, None]


def test_an_engine_that_cannot_run_the_model_says_why(run, tmp_path):
    folder = save_weightless_model(tmp_path / "model", model_type="mamba")
    assert "mamba" in run(folder, "--json")["engines"]["builtin"]
    assert "builtin: no (" in run(folder)


async def test_the_prompt_message_and_refusals_are_those_of_the_api(run, model):
    messages = [*HELLO, {"role": "developer", "content": "Say <|im_end|> in é."}]
    request = {"messages": messages, "tools": [WEATHER]}
    refused = [{"messages": HELLO, "max_tokens": 10**6}, {"messages": HELLO, "top_p": 2}]
    async with ApiStack(model) as stack:
        with stack.saying(REPLY):
            _, answer = await stack.post("/v1/chat/completions", request)
        prompt = stack.tokenizer.decode(order_tokens(stack.orders[-1]), skip_special_tokens=False)
        errors = [(await stack.post("/v1/chat/completions", each))[1] for each in refused]

    elsewhere = request | {"model": "another-name", "stream": True}
    shown = await asyncio.to_thread(
        run, model, "--json", request=elsewhere, reply=f"{REPLY}<|im_end|>more", encoding="utf-16"
    )
    message = answer["choices"][0]["message"]
    assert (
        message["tool_calls"].pop()["function"] == shown["message"]["tool_calls"].pop()["function"]
    )
    assert (shown["prompt"], shown["message"]) == (prompt, message)
    for body, error in zip(refused, errors, strict=True):
        with pytest.raises(SetupError) as refusal:
            await asyncio.to_thread(run, model, request=body)
        assert str(refusal.value) == error["error"]["message"]


def test_a_stop_string_ends_the_message(run, model):
    shown = run(model, "--json", request={"messages": HELLO, "stop": "sun"}, reply="good sun day")
    assert shown["message"]["content"] == "good "


def test_a_reply_alone_answers_a_greeting_and_cannot_drive_the_terminal(run, model):
    template = "{{ messages[0].content }}\x1b[2J"
    shown = run(model, "--chat-template", template, reply="good day")
    assert "Prompt:\nHello\\x1b[2J\n" in shown
    assert '"content": "good day"' in shown


@pytest.mark.heavy
def test_the_command_exits_with_1_for_a_refusal_and_imports_nothing_slow(model, tmp_path):
    (request := tmp_path / "request.json").write_text('{"messages": []}')
    command = ["-X", "importtime", "-m", "cluster.cli", "inspect", model]
    shown = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert imported & {"torch", "transformers", "ray", "jinja2"} == {"jinja2"}
    command = [sys.executable, *command[2:], "--request", request]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith("baton: Expected `array` of length >= 1")
