"""A web page on another origin streams from a live split cluster."""

import json
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from tests.support.browser import open_tab
from tests.support.cluster import run_cluster

# Its body is gzipped by the browser, and its headers are not the kind that skip the preflight.
PAGE = """<!doctype html><script type="module">
const api = new URLSearchParams(location.search).get("api");
async function post(body) {
  const plain = new Blob([JSON.stringify(body)]).stream();
  const packed = plain.pipeThrough(new CompressionStream("gzip"));
  return fetch(`${api}/v1/chat/completions`, {
    method: "POST",
    headers: {
      "Authorization": "Bearer unused",
      "Content-Type": "application/json",
      "Content-Encoding": "gzip",
      "X-Baton-Trace": "1",
    },
    body: await new Response(packed).blob(),
  });
}
try {
  const messages = [{role: "user", content: "good day"}];
  const response = await post({messages, max_tokens: 20, ignore_eos: true, stream: true});
  const reads = [];
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) reads.push(text);
  const refusal = await (await post({messages, n: 0})).json();
  const models = await (await fetch(`${api}/v1/models`)).json();
  window.seen = {reads, refusal, models, id: response.headers.get("X-Request-Id")};
} catch (error) {
  window.seen = {error: String(error)};
}
</script>"""


@asynccontextmanager
async def site():
    async def page(_request):
        return web.Response(text=PAGE, content_type="text/html")

    (app := web.Application()).router.add_get("/", page)
    async with LocalServer(app) as server:
        yield f"http://127.0.0.1:{server.port}"


async def seen_by_page(origin, api):
    async with open_tab(f"{origin}/?api={api}") as tab:
        await tab.wait_until("window.seen")
        return await tab.evaluate("window.seen")


@pytest.mark.clients
async def test_a_page_streams_from_a_listed_origin_and_from_no_other(tmp_path, word_model):
    async with site() as listed, site() as unlisted:
        config = {"model": str(word_model), "engine": "sim", "sim": {"step_ms": 100}}
        config |= {"router": {"split": "always"}, "api": {"cors_origins": [listed]}}
        with run_cluster(tmp_path, config) as cluster:
            seen = await seen_by_page(listed, cluster.url)
            assert "Failed to fetch" in (await seen_by_page(unlisted, cluster.url))["error"]
    assert "error" not in seen, seen
    *events, done = [line[6:] for line in "".join(seen["reads"]).splitlines() if line]
    chunks = [json.loads(each) for each in events]
    text = "".join(each["choices"][0]["delta"].get("content", "") for each in chunks)
    assert (len(text.split()), done, len(seen["reads"]) > 1) == (20, "[DONE]", True)
    assert chunks[-1]["baton"]["prefill_worker"]
    assert seen["id"]
    assert (seen["refusal"]["error"]["param"], len(seen["models"]["data"])) == ("n", 1)
