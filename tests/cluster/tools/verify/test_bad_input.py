"""What cannot be compared gets one line and exit status 2, and text stays text."""

import pytest
from aiohttp import web

from tests.cluster.tools.verify.gateway import gateway
from tests.support.api_stack import ApiStack, key_of
from tests.support.cluster import free_port

pytestmark = pytest.mark.asyncio(loop_scope="package")
ESCAPES = "\x1b[2J\x9b[bold]\u202e"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--url", "127.0.0.1:{port}"], "nothing answers at http://127.0.0.1:{port}"),
        (["--reference", "127.0.0.1:{port}/v1"], "nothing answers at http://127.0.0.1:{port}"),
        (["--url", "ftp://127.0.0.1"], "not an http or https URL"),
        (["--url", "me:secret@127.0.0.1:{port}"], "put the key in OPENAI_API_KEY"),
        (["--url", "{url}/elsewhere"], "HTTP 404"),
        (["--model", "huge"], "does not serve 'huge'; it has tiny"),
        (["--reference-model", "huge"], "does not serve 'huge'"),
        (["--reference", "./no-such-model"], "'./no-such-model' is not a folder"),
        (["--reference", "."], "has no config.json"),
        (["--reference", ".", "--reference-device", "abacus"], "abacus cannot be used"),
        (
            ["--reference-dtype", "float16"],
            "--reference-dtype applies only when --reference is a model",
        ),
        (["--max-tokens", "1000"], "prompts.jsonl, line 2: its "),
    ],
)
async def test_a_wrong_flag_is_named(stack, complaint, flags, cause):
    names = {"port": free_port(), "url": stack.url}
    line = await complaint(stack.url, stack.url, *(each.format(**names) for each in flags))
    assert cause.format(**names) in line


async def test_a_threshold_that_nothing_could_breach_is_refused(stack, baton_verify):
    assert (await baton_verify(stack.url, stack.url, "--max-distance", "nan")).exit_code == 2


async def test_a_broken_prompt_is_named_before_any_server_is_asked(complaint):
    nowhere = f"127.0.0.1:{free_port()}"
    assert "prompts.jsonl, line 2" in await complaint(nowhere, nowhere, rows=["a", {"prompt": 1}])


async def test_a_missing_key_is_named_by_its_variable(model, complaint):
    tenants = {"a": {}}
    async with ApiStack(model, tenants=tenants) as stack, ApiStack(model, tenants=tenants) as other:
        env = {"OPENAI_API_KEY": key_of("a"), "BATON_REFERENCE_API_KEY": None}
        line = await complaint(stack.url, other.url, env=env)
    assert "HTTP 401" in line
    assert line.endswith("put its key in BATON_REFERENCE_API_KEY")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: web.json_response({"error": {"message": ESCAPES}}, status=500), r"500: \x1b[2J"),
        (lambda: web.Response(text="<html>"), "does not answer as expected"),
        (lambda: web.Response(status=307, headers={"Location": "/other"}), "HTTP 307"),
    ],
)
async def test_a_server_that_breaks_mid_run_is_no_verdict(stack, complaint, answer, cause):
    def break_on_ids(body, _headers):
        return answer() if isinstance(body["prompt"], list) else None

    async with gateway(stack, before=break_on_ids) as url:
        line = await complaint(url, stack.url)
    assert cause in line
    assert line.isprintable()


async def test_a_servers_tokens_stay_text_in_the_report(stack, model, baton_verify, complaint):
    def write_escapes(body, answer):
        if (logprobs := answer["choices"][0]["logprobs"]) and not body.get("echo"):
            logprobs["tokens"][1] = ESCAPES

    async with gateway(stack, after=write_escapes) as url:
        result = await baton_verify(url, stack.url)
        assert r"lacks the token '\x1b[2J" in await complaint(url, model)
    assert result.exit_code == 1
    assert r"'\x1b[2J\x9b[bold]\u202e' for the reference's" in result.stdout
    assert result.stdout.replace("\n", "").isprintable()
