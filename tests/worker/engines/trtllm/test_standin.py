"""The stand-in is only worth testing against while it is strict."""

import importlib

import pytest

from tests.worker.engines.trtllm.helpers import only_1_2


@only_1_2
def test_the_older_line_lacks_the_newer_names(line, word_model):
    api = importlib.import_module("tensorrt_llm.llmapi")
    assert not hasattr(api, "Eagle3DecodingConfig")
    assert not hasattr(api.LLM, "_check_health")
    with pytest.raises(TypeError, match="disagg_request_id"):
        api.DisaggregatedParams(disagg_request_id=1 << 40)
    with pytest.raises(ValueError, match="transceiver_runtime"):
        api.LLM(str(word_model), cache_transceiver_config={"transceiver_runtime": "CPP"})


def test_names_that_no_release_has_are_rejected(line):
    api = importlib.import_module("tensorrt_llm.llmapi")
    with pytest.raises(TypeError, match="logit_bias"):
        api.SamplingParams(logit_bias={})
    with pytest.raises(ImportError):
        importlib.import_module("tensorrt_llm.engine")
