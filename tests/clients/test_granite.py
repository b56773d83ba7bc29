"""A real mixture-of-experts model, split over two CPU workers. It needs 17 GiB of free memory."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cluster.config.model_files import resolve_model
from tests.clients.test_clients import BIN, HERE, KEY, run
from tests.support.cluster import run_cluster

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
POOL = {"gpus_per_worker": 0}
CONFIG = {
    "model": GRANITE,
    "engine": "builtin",
    "router": {"split": "always"},
    "pools": {"prefill": POOL, "decode": POOL},
}
PROMPT, NEW_TOKENS = "The three largest cities of France are", 16


@pytest.fixture
def granite_folder():
    """As a fixture it also runs outside the namespace, where the model can be downloaded."""
    return resolve_model(GRANITE, None).folder(weights=True)


def greedy_tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    return output[0, -NEW_TOKENS:].tolist()


# The SDK is installed only for `make test-clients`, so `make test-slow` goes without the tool loop.
@pytest.mark.parametrize(
    "with_agent",
    [
        pytest.param(False, marks=pytest.mark.slow, id="tokens"),
        pytest.param(True, marks=pytest.mark.clients, id="tokens_and_tool_loop"),
    ],
)
@pytest.mark.model
@pytest.mark.isolated
@pytest.mark.timeout(1200)
def test_granite_through_a_split_cluster(tmp_path, granite_folder, with_agent):
    expected = greedy_tokens(granite_folder)
    gc.collect()  # The workers need the reference model's memory.
    with run_cluster(tmp_path, CONFIG) as cluster:
        reply = cluster.client.completions.create(
            model=GRANITE,
            prompt=PROMPT,
            max_tokens=NEW_TOKENS,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        assert reply.choices[0].token_ids == expected
        assert reply.baton["transferred_tokens"] == reply.usage.prompt_tokens
        if with_agent:
            script = HERE / "with_agents_sdk.py"
            run(tmp_path, BIN / "python", script, f"{cluster.url}/v1", KEY, GRANITE)
        cluster.wait_until_idle()
        assert cluster.workers("decode")[0]["computed_prompt_tokens"] == 0
