import json
import re

import pytest

from tests.support.cluster import run_cluster
from tests.support.dialect_models import save_dialect_model
from tests.support.word_model import save_weightless_model

pytestmark = [pytest.mark.cluster, pytest.mark.slow]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
FIRST_SYSTEM_ONLY = (
    "{% for m in messages %}{% if loop.first or m.role != 'system' %}{{ m.content }};{% endif %}"
    "{% endfor %}"
)


def test_a_model_is_served_with_another_tokeniser_and_template_and_yarns_context(tmp_path):
    model = save_weightless_model(
        tmp_path / "model", max_position_embeddings=256, rope_scaling=YARN
    )
    (model / "tokenizer.json").unlink()
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 12}))
    save_dialect_model(tmp_path / "other", "hermes")
    (tmp_path / "chat.jinja").write_text(FIRST_SYSTEM_ONLY)
    config = {"model": "model", "engine": "builtin", "weights": "random"}
    config |= {"tokenizer": "other", "chat_template": "chat.jinja", "router": {"split": "always"}}
    # Each of these letters is one token.
    texts = {"system": "x" * 100, "developer": "y" * 200, "user": "z" * 300}
    messages = [{"role": role, "content": text} for role, text in texts.items()]

    with run_cluster(tmp_path, config) as cluster:
        assert cluster.get("/v1/models")["data"][0]["max_model_len"] == 1024
        replies = [
            cluster.client.chat.completions.create(
                model="model", messages=messages, extra_body={"guided_regex": "[a-z]{40}"}
            )
            for _ in range(2)
        ]
    first, second = (reply.choices[0].message.content for reply in replies)
    assert first == second
    assert re.fullmatch("[a-z]{12}", first)
    assert replies[0].usage.prompt_tokens == 600 + len("\n\n;;")
