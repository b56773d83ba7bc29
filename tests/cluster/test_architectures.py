"""Model families through a whole cluster: on the GPU where there is one."""

import pytest

from tests.support.cluster import run_cluster
from tests.support.tiny_models import MAIN_FAMILIES, reference_tokens, save_tiny_model
from tests.support.word_model import ids_of, save_word_tokenizer
from tests.support.workers import random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("transport", ["nixl", "grpc"])
@pytest.mark.parametrize("family", [*MAIN_FAMILIES, "granitemoe"])
def test_greedy_output_equals_transformers(tmp_path, family, transport):
    model = save_word_tokenizer(save_tiny_model(tmp_path / "tiny", family))
    pool = {"step_tokens": 128, "max_sequences": 8, "kv_cache_tokens": 4096}
    config = {
        "model": "tiny",
        "dtype": "float32",
        "router": {"split": "always"},
        "transfer": {"transport": transport},
        "pools": {"prefill": pool, "decode": pool},
    }
    with run_cluster(tmp_path, config) as cluster:
        # 64 twice: the second time it is wholly cached.
        for length in (1, 31, 32, 33, 300, 64, 64):
            prompt = random_prompt(length)
            reply = cluster.client.completions.create(
                model="tiny", prompt=prompt, temperature=0, extra_body={"ignore_eos": True}
            )
            assert ids_of(reply.choices[0].text) == reference_tokens(model, prompt, 16)
            assert reply.baton["transport"] == (
                None if reply.usage.prompt_tokens_details.cached_tokens else transport
            )
        cluster.wait_until_idle()
        assert cluster.workers("decode")[0]["computed_prompt_tokens"] == 0
