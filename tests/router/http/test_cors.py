import pytest
import pytest_asyncio

from cluster.config.file import parse_config
from protocol.errors import SetupError
from tests.support.api_stack import HELLO, ApiStack, bearer

in_module_loop = pytest.mark.asyncio(loop_scope="module")
PAGE = "http://localhost:3000"
ALLOWED = "Access-Control-Allow-Origin"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}
CHAT = {"messages": HELLO, "max_tokens": 4}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=[True, False])
async def stack(word_model, request):
    api = {"cors_origins": (PAGE, "https://Chat.Example.com:443/")}
    async with ApiStack(word_model, api=api, tenants={"a": {}}, fast_path=request.param) as stack:
        yield stack


@in_module_loop
@pytest.mark.parametrize("origin", [PAGE, "https://chat.example.com"])
async def test_a_preflight_needs_no_key_and_allows_any_header(stack, origin):
    headers = PREFLIGHT | {"Origin": origin}
    async with stack.http.options("/v1/chat/completions", headers=headers) as response:
        assert (response.status, response.headers[ALLOWED]) == (200, origin)
        assert "x-stainless-os" in response.headers["Access-Control-Allow-Headers"]


@in_module_loop
@pytest.mark.parametrize(
    ("method", "path", "body", "has_key", "status"),
    [
        ("POST", "/v1/chat/completions", CHAT, True, 200),
        ("POST", "/v1/chat/completions", CHAT | {"stream": True}, True, 200),
        ("POST", "/v1/chat/completions", CHAT | {"n": 0}, True, 400),
        ("POST", "/v1/chat/completions", CHAT, False, 401),
        ("POST", "/v2/models/tiny/generate", {"text_input": "river"}, True, 200),
        ("GET", "/v1/models", None, True, 200),
        ("GET", "/nowhere", None, True, 404),
    ],
)
async def test_every_kind_of_response_can_be_read(stack, method, path, body, has_key, status):
    headers = {"Origin": PAGE} | (bearer("a") if has_key else {})
    async with stack.http.request(method, path, json=body, headers=headers) as response:
        assert (response.status, response.headers.getall(ALLOWED)) == (status, [PAGE])
        assert "Origin" in response.headers["Vary"]
        assert await response.read()


@in_module_loop
async def test_other_origins_are_not_allowed(stack, words):
    for server, origin in ((stack, "http://localhost:3001"), (words, PAGE)):
        headers = {"Origin": origin} | bearer("a")
        async with server.http.options("/v1/completions", headers=headers | PREFLIGHT) as response:
            assert (response.ok, ALLOWED in response.headers) == (False, False)
        async with server.http.post("/v1/chat/completions", json=CHAT, headers=headers) as response:
            assert (response.ok, ALLOWED in response.headers) == (True, False)


async def test_not_even_a_listed_origin_may_read_an_admin_route(word_model):
    async with ApiStack(word_model, api={"cors_origins": ("*",)}) as stack:
        for path in ("/v1/cluster", "/v1/cluster/activity", "/metrics/targets"):
            for origin, status in ((PAGE, 403), (stack.url, 200)):
                async with stack.http.get(path, headers={"Origin": origin}) as response:
                    assert response.status == status


@pytest.mark.parametrize("origin", ["localhost:3000", "https://a.com/app", "https://*.a.com", ""])
def test_an_entry_that_could_never_match_is_refused(origin):
    with pytest.raises(SetupError, match="not an origin"):
        parse_config({"api": {"cors_origins": ["*", origin]}})
