"""The manual's requests, sent to a real router with `sim` workers."""

import argparse
import asyncio
import json
import re

import pytest
import yaml

from cluster.config.file import parse_config
from tests.manual.pages import code_blocks, shell_commands, table_rows
from tests.support.api_stack import ApiStack, bearer, sse_data
from tests.support.stack import MODEL

DEFAULT_URL = "http://127.0.0.1:8000"

CURL = argparse.ArgumentParser("curl")
CURL.add_argument("url")
CURL.add_argument("-H", dest="headers", action="append", default=[])
CURL.add_argument("-d", dest="body")


def aliases_configured_by(page):
    configs = [parse_config(yaml.safe_load(each)) for each in code_blocks(page, "yaml")]
    return tuple(alias for config in configs for alias in config.api.model_aliases)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/quickstart.md", "docs/migrating.md", "docs/api.md"]
)
async def test_each_curl_gets_a_reply(page, word_model):
    calls = [CURL.parse_args(arguments) for arguments in shell_commands(page, "curl")]
    assert calls
    async with ApiStack(word_model, api={"model_aliases": aliases_configured_by(page)}) as stack:
        for call in calls:
            headers = dict(header.split(": ") for header in call.headers)
            path = call.url.removeprefix(DEFAULT_URL)
            assert path.startswith("/")
            response = await stack.http.post(path, data=call.body, headers=headers)
            text = await response.text()
            assert response.status == 200, text
            if json.loads(call.body).get("stream"):
                assert sse_data(text)[-1] == "[DONE]"
            if "X-Baton-Trace" in headers:
                assert json.loads(text)["baton"]["transferred_tokens"] > 0


async def test_the_openai_example_prints_a_reply(word_model, capsys):
    (example,) = code_blocks("docs/api.md", "python")
    assert DEFAULT_URL in example
    async with ApiStack(word_model) as stack:
        await asyncio.to_thread(exec, example.replace(DEFAULT_URL, stack.url), {})
    assert capsys.readouterr().out.strip()


async def test_the_table_of_routes_says_which_key_each_needs(word_model):
    rows = [row for row in table_rows("docs/api.md") if "Auth" in row]
    assert rows
    async with ApiStack(word_model, tenants={"user": {}, "ops": {"admin": True}}) as stack:
        for row in rows:
            method = row["Route"].strip("`").split()[0]
            for route in re.findall(r"/[^`]*", row["Route"]):
                path = re.sub(r"\{\w+\}", MODEL, route)
                statuses = []
                for headers in ({}, bearer("user"), bearer("ops")):
                    async with stack.http.request(method, path, headers=headers) as response:
                        statuses.append(response.status)
                # A POST that gets past authentication is refused for having no body.
                passed = 400 if method == "POST" else 200
                passed = {"[TGI's API](#tgi)": 422, "Triton's list of models": 200}.get(
                    row["Purpose"], passed
                )
                # No worker has the model's name as its id.
                passed = 404 if "/workers/" in route else passed
                expected = {
                    "None": [passed, passed, passed],
                    "Any key": [401, passed, passed],
                    "Admin key": [401, 403, passed],
                }
                assert statuses == expected[row["Auth"]], route
