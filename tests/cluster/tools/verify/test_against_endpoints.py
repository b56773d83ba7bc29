"""The command with a server as the reference, and with servers that can do less than `builtin`."""

import pytest
from aiohttp import web

from cluster.tools.verify.connection import Connection
from cluster.tools.verify.endpoint import Endpoint
from cluster.tools.verify.token_ids import TokenIds
from router.text.vocabulary import Vocabulary
from tests.cluster.tools.verify.gateway import gateway
from tests.support.api_stack import ApiStack
from tests.support.dialect_models import save_dialect_model

pytestmark = pytest.mark.asyncio(loop_scope="package")
PLAIN = ["good day, river", "the open land"]


@pytest.fixture(scope="module")
def wordy():
    """Keeps a random model to whole characters, whose ids /tokenize can give."""

    def favour_ascii(body, _headers):
        body["logit_bias"] = dict.fromkeys(map(str, range(3, 97)), 100)

    return favour_ascii


@pytest.mark.parametrize("refuses", [(), ("echo",)], ids=["by echo", "by restarts"])
async def test_a_server_judges_the_tokens_after_a_divergence_as_transformers_does(
    stack, perturbed, model, report, wordy, refuses
):
    async with gateway(perturbed, before=wordy) as url, gateway(stack, refuses=refuses) as other:
        found, expected = await report(url, other), await report(url, model)
    assert (found["passed"], found["reply_tokens"]["tokens"]) == (False, 36)
    assert found["reply_tokens"]["agreement"] == expected["reply_tokens"]["agreement"] < 0.9
    if refuses:
        assert found["gaps"] == [
            "The prompts' own tokens (no echo with logprobs from the reference)"
        ]
        # Where a token is not among the reference's likeliest, its bound stands for it.
        assert found["reply_tokens"]["reference_perplexity"] > 1
        assert (
            found["reply_tokens"]["reference_perplexity"]
            <= expected["reply_tokens"]["reference_perplexity"]
        )
    else:
        for part in ("reply_tokens", "prompt_tokens"):
            assert found[part] == pytest.approx(expected[part], abs=1e-3, rel=1e-3)


@pytest.mark.parametrize("dialect", ["hermes", "mistral"])
async def test_ids_are_found_for_tokens_that_no_tokeniser_would_give(tmp_path, dialect):
    async with (
        ApiStack(save_dialect_model(tmp_path, dialect)) as stack,
        Connection(stack.url, "NO_SUCH_KEY") as connection,
    ):
        vocabulary = Vocabulary(stack.tokenizer, 512)
        whole = stack.tokenizer.encode("a river好", add_special_tokens=False).ids[1:]
        # " river" again, as " riv", "e" and "r"; then a token that ends a turn.
        ids = [*whole, whole[0] - 2, *map(stack.tokenizer.token_to_id, "er"), 2]
        tokens = [vocabulary.spelling(each)[0] for each in ids]
        finder = TokenIds(await Endpoint.find(connection, None, "--model"))
        assert await finder.of(tokens) == ids
        assert await finder.of([tokens[0], "no token", tokens[0]]) == ids[:1]


async def test_a_server_with_only_openais_own_api_is_compared_and_the_gaps_are_told(
    stack, perturbed, report, baton_verify, complaint
):
    lacks = ("/tokenize", "echo", "ignore_eos", "cache_salt")
    async with gateway(stack, refuses=lacks) as url, gateway(perturbed, refuses=lacks) as other:
        same = await baton_verify(url, url, rows=PLAIN)
        found = await report(other, url, "--max-tokens", 30, rows=PLAIN)
        assert "line 3: neither side has /tokenize" in await complaint(url, url)
        assert "needs a Baton router" in await complaint(url, stack.url, "--min-hand-offs", 1)
    assert same.stdout.endswith("PASSED, except for what was not checked\n")
    assert "Not checked: Tokenising" in same.stdout
    assert not found["passed"]
    assert any("tokens that the reference could not score" in each for each in found["gaps"])


async def test_sim_is_compared_by_its_text_and_a_logprob_threshold_is_refused(
    model, report, complaint
):
    async with ApiStack(model) as split, ApiStack(model, split="never") as local:
        found = await report(split.url, local.url)
        assert (found["passed"], found["paths"]["hand_offs"]) == (True, 3)
        assert "not returned by the endpoint or the reference" in found["gaps"][0]
        assert not (await report(split.url, model))["passed"]
        refusal = await complaint(split.url, local.url, "--max-perplexity-change", 0.1)
        assert "--max-perplexity-change needs log probabilities" in refusal
        assert "The hand-off" in (await report(local.url, split.url))["gaps"][-1]
        assert "only 0 of 3" in await complaint(local.url, split.url, "--min-hand-offs", 1)


@pytest.mark.parametrize("flags", [(), ("--text-only",)])
async def test_a_server_that_stops_too_soon_fails(stack, model, report, flags):
    def cut_short(body, _headers):
        body["max_tokens"] = min(body["max_tokens"], 3)

    async with gateway(stack, before=cut_short) as url:
        found = await report(url, model, *flags, rows=PLAIN)
    assert not found["passed"]
    assert "(end of reply)" in {each["token"] for each in found["divergences"]}


async def test_a_server_that_ends_where_the_reference_does_passes(stack, report):
    def end_at_any_letter(body, _headers):
        body["stop_token_ids"] = list(range(35, 95))

    async with gateway(stack, before=end_at_any_letter) as url:
        found = await report(url, url)
    assert found["passed"]
    assert "ignore_eos was not honoured" in found["gaps"][0]


async def test_a_reference_that_scores_nothing_passes_nothing(stack, complaint):
    def say_nothing(body, answer):
        answer["usage"]["completion_tokens"] = 0
        answer["choices"][0] = {"text": "", "logprobs": {}}

    async with gateway(stack, after=say_nothing) as url:
        assert "no token of any reply could be compared" in await complaint(stack.url, url)


async def test_each_side_gets_its_own_key_and_a_rate_limit_is_waited_out(stack, report):
    keys = [], []

    def limiting(seen):
        def limit(_body, headers):
            seen.append(headers.get("Authorization"))
            return None if len(seen) % 5 else web.Response(status=429, headers={"Retry-After": "0"})

        return limit

    async with (
        gateway(stack, before=limiting(keys[0])) as url,
        gateway(stack, before=limiting(keys[1])) as other,
    ):
        env = {"OPENAI_API_KEY": "one", "BATON_REFERENCE_API_KEY": "two"}
        assert (await report(url, other, env=env))["passed"]
    assert list(map(set, keys)) == [{"Bearer one"}, {"Bearer two"}]
