import json

import pytest

from protocol.errors import SetupError
from protocol.model import ModelSource
from protocol.worker_pb2 import FEATURE_PENALTIES
from router.generation.options import Options
from router.generation.sampling_defaults import Recommended, SamplingDefaults
from router.settings import RouterSettings, RouterSpec
from tests.support.api_stack import HELLO, ApiStack
from tests.support.stack import MODEL
from tests.support.word_model import save_weightless_model

RECOMMENDED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05}


def model_recommending(folder, **values):
    (save_weightless_model(folder) / "generation_config.json").write_text(json.dumps(values))
    return folder


async def sampling_of(stack, path, **body):
    status, reply = await stack.post(path, {"model": MODEL} | body)
    assert status == 200, reply
    sampling = stack.orders[-1].sampling
    return (sampling.temperature, sampling.top_k, sampling.top_p or 1, sampling.max_tokens), reply


async def test_a_request_gets_the_models_values_for_what_it_leaves_out(tmp_path, caplog):
    async with ApiStack(model_recommending(tmp_path, max_new_tokens=3, **RECOMMENDED)) as stack:
        chat = {"path": "/v1/chat/completions", "messages": HELLO}
        assert (await sampling_of(stack, **chat))[0] == (0.6, 20, 0.95, 3)
        own = {"temperature": 0, "top_k": -1, "max_tokens": 5}
        assert (await sampling_of(stack, **chat, **own))[0] == (0, 0, 0.95, 5)
        assert (await sampling_of(stack, "/v1/completions", prompt="a"))[0] == (0.6, 20, 0.95, 16)

        used, reply = await sampling_of(stack, "/v1/responses", input="a", top_p=0.5)
        assert (used, reply["temperature"], reply["top_p"]) == ((0.6, 20, 0.5, 3), 0.6, 0.5)

        triton = {"path": f"/v2/models/{MODEL}/generate", "text_input": "a", "max_tokens": 2}
        assert (await sampling_of(stack, **triton))[0] == (0, 0, 1, 2)
        assert (await sampling_of(stack, **triton, top_k=5))[0] == (1, 5, 1, 2)
        tgi = {"inputs": "a", "parameters": {"max_new_tokens": 2, "do_sample": True}}
        assert (await sampling_of(stack, "/generate", **tgi))[0] == (1, 0, 1, 2)
    # The sim engine has no penalties.
    assert caplog.text.count("sets repetition_penalty, which is not applied") == 1


async def test_openais_values_can_be_kept(tmp_path):
    api = {"sampling_defaults": "openai"}
    async with ApiStack(model_recommending(tmp_path, **RECOMMENDED), api=api) as stack:
        used, reply = await sampling_of(stack, "/v1/responses", input="a", max_output_tokens=2)
    assert (used, reply["temperature"], reply["top_p"]) == ((1, 0, 1, 2), 1, 1)


def test_a_penalty_is_applied_where_the_workers_have_penalties():
    class Catalog:
        def all_workers_have(self, feature):
            return feature == FEATURE_PENALTIES

    request = Options()
    SamplingDefaults(Recommended(repetition_penalty=1.05, min_p=0.1), Catalog()).fill_in(request)
    assert (request.repetition_penalty, request.min_p) == (1.05, None)


def test_an_impossible_default_stops_the_start_and_names_the_way_out(tmp_path):
    model = ModelSource(str(model_recommending(tmp_path, top_p=7)))
    with pytest.raises(SetupError, match=r"top_p.*api\.sampling_defaults: openai"):
        Recommended.read(RouterSpec(model, "m", 64, 32, RouterSettings()))
