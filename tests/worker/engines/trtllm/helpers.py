import json

import pytest

from tests.support.word_model import save_weightless_model
from tests.support.workers import make_order

only_1_2 = pytest.mark.parametrize("line", ["1.2"], indirect=True)
only_1_3 = pytest.mark.parametrize("line", ["1.3"], indirect=True)


def llm_of(worker):
    return worker.server.engine._runtime._llm


def executor_of(worker):
    return llm_of(worker)._executor


def features_of(worker):
    return worker.server.engine._runtime.abilities.features


def guided_order(prompt, generated=(), schema='{"type": "object"}', **options):
    order = make_order(prompt, generated, stop_token_ids=[2], **options)
    order.grammar.json_schema = schema
    return order


def save_hybrid_model(folder):
    return save_weightless_model(folder, hybrid_override_pattern="M*")


def save_adapter(folder, **config):
    folder.mkdir()
    config = {"r": 8, "target_modules": ["q_proj", "v_proj"]} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def save_built_folder(folder, *, mapping=None, plugins=None, **limits):
    folder.mkdir()
    build = {"max_seq_len": 4096, "max_batch_size": 16, "max_num_tokens": 64} | limits
    build["plugin_config"] = {"tokens_per_block": 16, "use_paged_context_fmha": True}
    build["plugin_config"] |= plugins or {}
    pretrained = {"vocab_size": 512, "mapping": mapping or {"tp_size": 1, "pp_size": 1}}
    config = {"pretrained_config": pretrained, "build_config": build}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
