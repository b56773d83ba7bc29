"""Several models behind one router, with real workers and no Ray."""

import asyncio

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from router import model_directory
from router.control.interface import PoolTarget, Scaling
from tests.support.api_stack import key_of
from tests.support.kserve import WITH_GRPC, grpc_address, infer_request, kserve_client, text_of
from tests.support.models_stack import ModelsStack, save_shouting_model, tenant
from tests.support.waiting import eventually
from tests.support.word_model import save_weightless_model

pytestmark = pytest.mark.heavy

HELLO = [{"role": "user", "content": "good day"}]
GREEDY = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
TENSORS = [
    {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["air"]},
    {"name": "max_tokens", "datatype": "INT32", "shape": [1], "data": [6]},
]


@pytest.fixture
def models(tmp_path):
    return {
        "quiet": {"model": str(save_weightless_model(tmp_path / "quiet"))},
        "loud": {
            "model": str(save_shouting_model(tmp_path / "loud")),
            "max_context_tokens": 512,
            "api": {"model_aliases": ["shout"]},
        },
    }


def requests_to(model):
    """For each protocol: a path, a body, and where the reply has its text and its model."""
    named = {"model": model}
    return [
        (
            "/v1/chat/completions",
            named | GREEDY | {"messages": HELLO},
            lambda reply: (reply["choices"][0]["message"]["content"], reply["model"]),
        ),
        (
            "/v1/completions",
            named | GREEDY | {"prompt": "air"},
            lambda reply: (reply["choices"][0]["text"], reply["model"]),
        ),
        (
            "/v1/responses",
            named | {"input": "air", "max_output_tokens": 16, "temperature": 0},
            lambda reply: (reply["output"][0]["content"][0]["text"], reply["model"]),
        ),
        (
            "/v1/messages",
            named | GREEDY | {"messages": HELLO},
            lambda reply: (reply["content"][0]["text"], reply["model"]),
        ),
        (
            f"/v2/models/{model}/generate",
            {"text_input": "7", "max_tokens": 6, "exclude_input_in_output": True},
            lambda reply: (reply["text_output"], reply["model_name"]),
        ),
        (
            f"/v2/models/{model}/infer",
            {"inputs": TENSORS},
            lambda reply: (reply["outputs"][0]["data"][0].removeprefix("air"), reply["model_name"]),
        ),
        (
            "/generate",
            named | {"inputs": "air", "parameters": {"max_new_tokens": 6}},
            lambda reply: (reply["generated_text"], None),
        ),
    ]


async def samples(stack):
    async with stack.http.get("/metrics") as response:
        families = list(text_string_to_metric_families(await response.text()))
    assert len({each.name for each in families}) == len(families)
    return [sample for family in families for sample in family.samples]


def total(found, metric, **labels):
    return sum(s.value for s in found if s.name == metric and labels.items() <= s.labels.items())


async def test_every_protocol_reaches_the_model_that_it_names(models):
    async with ModelsStack({"models": models, "traffic": {"either": {"loud": 1}}}) as stack:
        for name, answering in (("quiet", "quiet"), ("shout", "shout"), ("either", "loud")):
            for path, body, read in requests_to(name):
                status, reply = await stack.call(path, body)
                assert status == 200, (path, reply)
                text, model = read(reply)
                assert text.islower() if name == "quiet" else text.isupper(), (path, text)
                assert model in (answering, None), path
        for name, tokens in (("quiet", [9, 0]), ("loud", [9, 9])):
            _, reply = await stack.call("/tokenize", {"model": name, "prompt": "air AIR"})
            assert reply["tokens"] == tokens
        for path, words, status in (("/", 1, 200), ("/generate_stream", 1, 200), ("/", 600, 422)):
            body = {"model": "either", "inputs": "air " * words}
            async with stack.http.post(path, json=body) as response:
                assert (response.status, response.headers["X-Baton-Model"]) == (status, "loud")
        _, info = await stack.call("/info?model=loud")
        assert (info["model_id"], info["max_total_tokens"]) == ("loud", 512)
        _, listed = await stack.call("/v1/models")
        contexts = {each["id"]: each["max_model_len"] for each in listed["data"]}
        assert contexts == {"quiet": 4096, "loud": 512, "shout": 512, "either": 512}


async def test_grpc_routes_by_name_and_session_and_keeps_a_tenant_to_its_models(models):
    document = {
        "models": models,
        "router": WITH_GRPC,
        "traffic": {"either": {"quiet": 0.5, "loud": 0.5}},
        "tenants": [tenant("all"), tenant("a", models=["loud"])],
    }

    async def side(name, caller="all", session=""):
        request = infer_request(name, "7", max_tokens=6, exclude_input_in_output=True)
        metadata = [("authorization", f"Bearer {key_of(caller)}"), ("x-session-id", session)]
        reply = await client.infer(request, metadata=metadata)
        assert text_of(reply).isupper() == (reply.model_name == "loud")
        return reply.model_name

    async with ModelsStack(document) as stack, kserve_client(grpc_address(stack)) as client:
        assert [await side(name) for name in models] == list(models)
        assert {await side("either", session=str(n)) for n in range(8)} == set(models)
        with pytest.raises(grpc.RpcError, match=r"NOT_FOUND[\s\S]*there is loud, shout"):
            await side("quiet", "a")


async def test_a_request_with_no_model_goes_to_served_name_and_is_otherwise_refused(models):
    async with ModelsStack({"models": models}) as stack:
        status, reply = await stack.chat(None)
        assert (status, reply["error"]["param"]) == (400, "model")
        assert "quiet, loud" in reply["error"]["message"]
    async with ModelsStack({"models": models, "served_name": "loud"}) as stack:
        assert (await stack.chat(None))[1]["model"] == "loud"


async def test_a_tenant_sees_and_uses_only_its_own_models(models):
    document = {
        "models": models,
        "traffic": {"either": {"quiet": 0.5, "loud": 0.5}},
        "tenants": [tenant("all"), tenant("a", models=["loud"]), tenant("b", models=["either"])],
    }
    document["tenants"].append(tenant("none", models=[]))
    async with ModelsStack(document) as stack:
        usable = {"all": "quiet, loud, shout, either", "a": "loud, shout", "b": "either"}
        for name, names in usable.items():
            _, listed = await stack.call("/v1/models", tenant=name)
            _, index = await stack.call("/v2/repository/index", {}, name)
            assert [each["id"] for each in listed["data"]] == names.split(", ")
            assert [each["name"] for each in index] == names.split(", ")
            status, reply = await stack.chat("missing", tenant=name)
            assert (status, reply["error"]["code"]) == (404, "model_not_found")
            assert reply["error"]["message"].endswith(f"there is {names}")
        others = [("/tokenize", {"model": "quiet", "prompt": "air"}), ("/v1/models/quiet", None)]
        others += [("/v1/messages/count_tokens", {"model": "quiet", "messages": HELLO})]
        others += [("/v2/models/quiet", None), ("/info?model=quiet", None)]
        for path, body, *_ in requests_to("quiet") + others:
            status, reply = await stack.call(path, body, "a")
            assert status == 404, path
            assert "there is loud, shout" in str(reply)
        assert (await stack.chat("either", tenant="b"))[0] == 200
        assert (await stack.chat(None, tenant="a"))[1]["model"] == "loud"
        for name in (None, "loud"):
            assert "this key may use no model" in str(await stack.chat(name, tenant="none"))


async def test_token_ids_are_refused_for_a_name_that_is_split_between_tokenisers(models):
    models["twin"] = {"model": models["quiet"]["model"]}
    traffic = {"mixed": {"quiet": 1, "loud": 0}, "alike": {"quiet": 0.5, "twin": 0.5}}
    with_ids = [
        ("/v1/completions", {"prompt": [9, 10]}),
        ("/v1/completions", {"prompt": "air", "logit_bias": {"9": 1}}),
        ("/v1/chat/completions", {"messages": HELLO, "stop_token_ids": [9]}),
        ("/tokenize", {"prompt": "air"}),
        ("/detokenize", {"tokens": [9]}),
    ]
    async with ModelsStack({"models": models, "traffic": traffic}) as stack:
        for path, body in with_ids:
            status, reply = await stack.call(path, body | {"model": "mixed"})
            assert status == 400
            assert "different tokenisers" in reply["error"]["message"]
        for path, body in (with_ids[0], *with_ids[3:]):
            assert (await stack.call(path, body | {"model": "alike"}))[0] == 200


async def test_a_worker_of_another_model_is_not_used_even_if_it_has_the_same_tokeniser(
    models, caplog
):
    models["loud"] = {"model": models["quiet"]["model"]}
    async with ModelsStack({"models": models}, without_workers=["loud"]) as stack:
        stack.router.models["loud"].connect([stack.workers[0].address])
        await eventually(lambda: "another model's worker" in caplog.text)
        assert (await stack.chat("loud"))[0] == 503


async def test_the_workers_of_an_earlier_main_model_do_not_answer_for_the_new_one(tmp_path, caplog):
    models = {name: {"model": str(save_weightless_model(tmp_path / name))} for name in ("a", "b")}
    before = ModelsStack({"served_name": "a", "models": models}, without_workers=["b"])
    after = ModelsStack({"served_name": "b", "models": models}, without_workers=["b"])
    async with before, after:
        after.router.models["b"].connect([before.workers[0].address])
        await eventually(lambda: "another model's worker" in caplog.text)
        assert (await after.chat("b"))[0] == 503


async def test_a_model_that_the_router_cannot_load_leaves_the_others_and_is_tried_again(
    models, tmp_path, monkeypatch
):
    monkeypatch.setattr(model_directory, "_LOAD_AGAIN_S", 0.05)
    stack = ModelsStack({"models": models}, without_workers=["loud"])
    (tmp_path / "loud" / "tokenizer.json").write_text("{")
    async with stack:
        assert (await stack.chat("quiet"))[0] == (await stack.call("/ready"))[0] == 200
        status, reply = await stack.chat("loud")
        assert status == (await stack.call("/v2/models/loud/ready"))[0] == 503
        assert str(tmp_path) not in reply["error"]["message"]
        _, loud = (await stack.call("/v1/cluster"))[1]["models"]
        assert loud["state"] == "failed"
        assert "tokenizer.json" in loud["problem"]
        save_shouting_model(tmp_path / "loud")
        await eventually(lambda: stack.router.models["loud"].is_loaded)
        await stack.add_worker(stack.blueprint.pools[1])
        assert (await stack.chat("loud"))[0] == 200


async def test_the_status_and_the_metrics_say_which_model(models):
    document = {"models": models, "traffic": {"either": {"quiet": 0.25, "loud": 0.75}}}
    async with ModelsStack(document, without_workers=["loud"]) as stack:
        problem = "a replica failed to start: the weights are cut short"
        stack.control_plane.state = Scaling({"loud-decode": PoolTarget(1, 1, 1, problem=problem)})
        await asyncio.gather(*(stack.chat(n, **GREEDY) for n in ("either", "quiet", "loud", "x")))
        _, cluster = await stack.call("/v1/cluster")
        found = await samples(stack)
    (worker,) = cluster["workers"]
    assert (worker["model"], worker["engine"], worker["pool"]) == ("quiet", "sim", "quiet-decode")
    assert [(each["state"], each["problem"]) for each in cluster["models"]] == [
        ("ready", ""),
        ("failed", f"pool loud-decode: {problem}"),
    ]
    outcomes = {
        (each.labels["model"], each.labels["outcome"]): each.value
        for each in found
        if each.name == "baton_requests_total"
    }
    assert outcomes == {("quiet", "ok"): 2, ("loud", "failed"): 1, ("", "invalid"): 1}
    assert total(found, "baton_first_token_seconds_count", model="quiet") == 2
    assert total(found, "baton_model_completion_tokens_total", model="quiet") == 12
    assert total(found, "baton_model_state", model="loud", state="failed") == 1
    assert total(found, "baton_traffic_share", model="loud", name="either") == 0.75
    assert total(found, "baton_traffic_requests_total", model="quiet", name="either") == 1
    assert total(found, "baton_pool_min_replicas", model="loud", pool="loud-decode") == 1


async def test_without_models_no_metric_has_a_model_label(models):
    async with ModelsStack(models["quiet"]) as stack:
        assert (await stack.chat(None))[0] == 200
        assert not [
            each for each in await samples(stack) if "model" in {*each.labels, each.name[6:11]}
        ]
