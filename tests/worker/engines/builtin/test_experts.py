"""What is particular to mixtures of experts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu

from benchmarks.checkpoint import write_checkpoint
from benchmarks.qwen3_moe import CONFIG as QWEN3_30B_A3B
from cluster.config.blueprint import draw_blueprint
from cluster.config.preflight import check_blueprint
from cluster.config.schema import Config
from tests.support.stack import Stack
from tests.support.tiny_models import reference_tokens, save_tiny_model
from tests.support.word_model import save_word_tokenizer
from tests.support.workers import random_prompt, worker_spec
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    error_over_mixed_steps,
    make_spec,
    one_line_error,
    relative_error,
    write_config,
)
from tests.worker.engines.builtin.test_adapters import peft_model, place_adapter, save_adapter
from worker.engines.builtin.architecture import Architecture
from worker.engines.builtin.experts import ExpertStack, LoopedExperts, Routing
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.builtin.sizing import GIB, Footprint, check_fit
from worker.engines.paged.runner import Chunk
from worker.engines.registry import engine_definition
from worker.settings import SpeculationSettings

PROMPT = random_prompt(40)


def check_before_ray(spec):
    engine_definition("builtin").check_pools({"decode": spec})


@pytest.mark.parametrize(
    "chosen",
    [[[3]] * 200, [[5, 0]], [[0, 4], [4, 2], [2, 0]], [[3, 1, 5, 0, 2, 4]] * 2],
    ids=["one takes every row", "one row", "some are empty", "all take every row"],
)
def test_a_row_gets_the_weighted_sum_of_its_experts(chosen):
    torch.manual_seed(0)
    gate_up, down, rows = (
        torch.randn(6, 16, 12),
        torch.randn(6, 12, 8),
        torch.randn(len(chosen), 12),
    )
    routing = Routing(torch.tensor(chosen), torch.rand(len(chosen), len(chosen[0])))
    gate, up = torch.einsum("rcoh,rh->rco", gate_up[routing.experts], rows).chunk(2, dim=2)
    expected = torch.einsum(
        "rc,rchi,rci->rh", routing.weights, down[routing.experts], silu(gate) * up
    )
    experts = LoopedExperts(ExpertStack(gate_up), ExpertStack(down), torch.float32)
    assert relative_error(experts(rows, routing), expected) < 1e-5


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_random_routers_spread_tokens_over_the_experts(tmp_path, monkeypatch, family):
    write_config(
        tmp_path,
        model_type=family,
        num_local_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=16,
        num_hidden_layers=12,
    )
    runner = BuiltinRunner(make_spec(tmp_path, weights="random"))
    run, touched = LoopedExperts.__call__, []

    def count(self, rows, routing):
        touched.append(len(routing.experts.unique()))
        return run(self, rows, routing)

    monkeypatch.setattr(LoopedExperts, "__call__", count)
    runner.logits([Chunk(list(range(24)), 0, list(range(6)), None)])
    # With even routing, 24 tokens would touch 30.7 of the 32 experts on average.
    assert len(touched) == 11
    assert min(touched) >= 24


@pytest.mark.parametrize(
    ("family", "fields", "bound"),
    [
        ("granitemoe", {"dtype": "bfloat16"}, 0.05),
        ("granitemoe", {"dtype": "float16"}, 0.01),
        ("granitemoe", {"pool": {"kv_dtype": "fp8"}}, 0.25),
        ("granitemoe", {"quantization": "fp8"}, 0.25),
        ("granite", {"quantization": "fp8"}, 0.25),
    ],
)
def test_lower_precisions_stay_close_to_transformers(tmp_path, family, fields, bound):
    # Every expert is chosen, since rounding may otherwise tip the choice between two of them.
    every_expert = {"num_experts_per_tok": 8} if family == "granitemoe" else {}
    runner = BuiltinRunner(make_spec(save_tiny_model(tmp_path, family, **every_expert), **fields))
    assert 1e-4 < error_over_mixed_steps(runner.logits, tmp_path, [9, 20], 4, 512, 16) < bound


async def test_a_split_reply_with_a_draft_model_matches_transformers(tmp_path):
    model = save_word_tokenizer(save_tiny_model(tmp_path, "granitemoe"))
    drafting = {"speculation": SpeculationSettings(method="draft", model=str(model))}
    prefill = worker_spec(model, "prefill", "builtin")
    decode = worker_spec(model, "decode", "builtin", pool=drafting)
    async with Stack(prefill, decode, split="always") as stack:
        reply = await stack.greedy(PROMPT, 30)
        assert stack.load("decode").accepted_draft_tokens > 0
    assert reply.tokens == reference_tokens(model, PROMPT, 30)
    assert reply.trace["transferred_tokens"] == len(PROMPT)


@pytest.mark.parametrize(
    ("family", "modules"), [("granitemoe", ["q_proj", "o_proj"]), ("granite", "all-linear")]
)
def test_an_adapter_matches_peft(tiny, tmp_path, family, modules):
    adapter = save_adapter(tmp_path, tiny(family), target_modules=modules)
    runner = BuiltinRunner(make_spec(tiny(family), pool={"adapters": {"x": adapter}}))
    place_adapter(runner, "x", 0)
    chunks = [Chunk(PROMPT, 0, [*range(n, 20, 2)], GREEDY, adapter_slot=-n) for n in (0, 1)]
    adapted, base = runner.logits(chunks)
    expected = peft_model(tiny(family), adapter)(torch.tensor([PROMPT])).logits[0, -1].detach()
    assert relative_error(adapted, expected) < 1e-4 < 0.1 < relative_error(base, expected)


@pytest.mark.parametrize(
    ("module", "config", "cause"),
    [
        ("mlp.experts.0.up_proj", {}, r"experts\.0\.up_proj"),
        ("mlp.gate", {}, r"mlp\.gate\."),
        ("mlp.up_proj", {}, r"mlp\.up_proj"),
        ("mlp.experts", {"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
    ],
)
def test_an_adapter_on_experts_is_refused(tmp_path, module, config, cause):
    write_config(tmp_path, model_type="qwen3_moe")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2} | config))
    name = f"base_model.model.model.layers.0.{module}.lora_A.weight"
    save_file({name: torch.zeros(2, 64)}, tmp_path / "adapter_model.safetensors")
    with one_line_error(rf"adapters\.x has .*{cause}.*not experts"):
        check_before_ray(make_spec(tmp_path, pool={"adapters": {"x": str(tmp_path)}}))


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_experts_of_an_odd_width_are_refused_on_a_gpu_only(tmp_path, family):
    widths = {"intermediate_size": 100, "moe_intermediate_size": 100}
    write_config(tmp_path, model_type=family, max_position_embeddings=1024, **widths)
    config = Config(model=str(save_word_tokenizer(tmp_path)), engine="builtin")
    check_blueprint(draw_blueprint(config, 0))
    with one_line_error("experts on a GPU.*expert width is 100.*of 16.*engine: .*trtllm"):
        check_blueprint(draw_blueprint(config, 2))


def test_qwen3_moe_needs_no_intermediate_size(tmp_path):
    write_config(tmp_path, model_type="qwen3_moe", intermediate_size=..., moe_intermediate_size=32)
    assert Architecture.read(tmp_path).intermediate_size == 32


def test_qwen3_30b_in_fp8_fits_half_an_h100(tmp_path):
    stated = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    spec = make_spec(write_config(tmp_path, **QWEN3_30B_A3B, quantization_config=stated), gpus=1)
    # The embeddings, the head, the routers and the norms stay in 16 bits.
    expected = 30_532_122_624 + 2 * 151_936 * 2048 + 48 * 128 * 2048
    footprint = Footprint.of(spec, Architecture.read(tmp_path))
    assert expected < footprint.weight_bytes < 1.005 * expected
    assert check_fit(spec, 40 * GIB) < 34 * GIB


@pytest.mark.parametrize("scales", ["tensor", "block"])
def test_the_benchmarks_checkpoint_loads(tmp_path, scales):
    small = {"vocab_size": 512, "hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 8}
    write_checkpoint(
        tmp_path, QWEN3_30B_A3B | small | {"num_hidden_layers": 2, "num_experts": 9}, scales
    )
    logits = BuiltinRunner(make_spec(tmp_path)).logits([Chunk([1, 2], 0, [0], GREEDY)])
    assert 0.5 < logits.std() < 2


def test_memory_counts_every_expert(tmp_path):
    spec = make_spec(write_config(tmp_path, **QWEN3_30B_A3B), dtype="bfloat16")
    assert Footprint.of(spec, Architecture.read(tmp_path)).weight_bytes == 2 * 30_532_122_624
    with one_line_error(r"weights 56\.87.*smaller model.*engine: .*trtllm"):
        check_fit(spec, 48 * GIB)


def test_a_missing_expert_is_named(tiny, tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    tensors = load_file(tiny("mixtral") / "model.safetensors")
    del tensors[name]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((tiny("mixtral") / "config.json").read_text())
    with one_line_error(f"no tensor {name}"):
        BuiltinRunner(make_spec(tmp_path))
