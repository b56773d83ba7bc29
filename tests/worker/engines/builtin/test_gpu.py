"""What only a GPU can show: the tuned bfloat16 path, warm-up, large pools and sharing."""

import math
import random
import re
from unittest.mock import patch

import pytest
import torch
import triton
from transformers import AutoModelForCausalLM

from protocol.model import load_tokenizer
from protocol.worker_pb2 import Sampling
from tests.support.tiny_models import (
    FAMILIES,
    reference_logits,
    save_byte_tokenizer,
    save_tiny_model,
)
from tests.support.workers import make_order, random_prompt
from tests.worker.engines.builtin.helpers import (
    GREEDY,
    ON_GPU,
    error_over_mixed_steps,
    generate,
    make_spec,
    relative_error,
    scattered_tables,
)
from tests.worker.engines.builtin.replies import Bench, guided
from tests.worker.engines.builtin.test_adapters import save_adapter
from worker.engines.builtin.cuda import gated_matmul
from worker.engines.builtin.cuda.small_matmul import is_tuned_for
from worker.engines.builtin.runner import BuiltinRunner
from worker.engines.paged.runner import Chunk
from worker.settings import Batching

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_logits_are_as_close_as_transformers_own(tmp_path, family):
    shape = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 128}
    # Every expert is chosen, since rounding may otherwise tip the choice between two of them.
    if family in ("granitemoe", "mixtral", "qwen3_moe"):
        count_key = "num_experts" if family == "qwen3_moe" else "num_local_experts"
        shape |= {count_key: 4, "num_experts_per_tok": 4}
    folder = save_tiny_model(tmp_path, family, **shape)
    tokens = random.Random(0).choices(range(512), k=1000)
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.inference_mode():
        peer_logits = peer(torch.tensor([tokens])).logits[0]
    peer_error = relative_error(peer_logits, reference_logits(folder, tokens))

    runner = BuiltinRunner(make_spec(folder, 4096, gpus=1, block_tokens=32))
    runner.memory.values.fill_(math.nan)
    error = error_over_mixed_steps(runner.logits, folder, [1, 32, 33, 700, 1000], 32, 128, 200)
    print(f"{family}: worst relative error {error:.4f}; transformers' {peer_error:.4f}")
    assert error < 1.25 * peer_error


def test_granite_moe_in_bfloat16_is_on_average_as_close_as_transformers_own(tmp_path):
    """With the layers of Granite 3.1 1B-A400M, whose routing tips now and then in 16 bits."""
    shape = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
    experts = {"intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    factors = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
    folder = save_tiny_model(
        tmp_path, "granitemoe", attention_multiplier=1 / 64, **shape, **experts, **factors
    )
    tokens = random.Random(0).choices(range(512), k=300)
    expected = reference_logits(folder, tokens)[200:]
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    with torch.inference_mode():
        peer_logits = peer(torch.tensor([tokens]).cuda()).logits[0, 200:]

    runner, table = BuiltinRunner(make_spec(folder, gpus=1, block_tokens=32)), list(range(10))
    runner.memory.values.fill_(math.nan)
    steps = [Chunk(tokens[:201], 0, table, GREEDY)]
    steps += [Chunk([tokens[at]], at, table, GREEDY) for at in range(201, 300)]
    logits = torch.cat([runner.logits([chunk]) for chunk in steps])
    error, peer_error = (
        relative_error(each.flatten(), expected.flatten()) for each in (logits, peer_logits)
    )
    print(f"relative error {error:.4f}; transformers' {peer_error:.4f}")
    assert error < 1.25 * peer_error


@pytest.mark.skipif(ON_GPU and not is_tuned_for(torch.device("cuda")), reason="needs a Hopper GPU")
@pytest.mark.parametrize(("adapted", "is_fused"), [("q_proj", True), ("up_proj", False)])
def test_a_long_fp8_prompt_has_its_gate_fused_unless_an_adapter_changes_it(
    tiny, tmp_path, adapted, is_fused
):
    folder, tokens = tiny("llama"), random.Random(0).choices(range(512), k=700)
    pool = {"adapters": {"a": save_adapter(tmp_path, folder, r=4, target_modules=[adapted])}}
    spec = make_spec(folder, gpus=0.2, quantization="fp8", batching=Batching(1024, 1), pool=pool)
    with patch.object(gated_matmul, "gated_matmul", wraps=gated_matmul.gated_matmul) as fused:
        runner = BuiltinRunner(spec)
    assert fused.called == is_fused
    logits = runner.logits([Chunk(tokens, 0, list(range(175)), GREEDY)])
    assert relative_error(logits, reference_logits(folder, tokens)[-1:]) < 0.25


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_nothing_compiles_after_warm_up(tmp_path, monkeypatch, family):
    # A shape of its own, so that no other test has compiled its kernels.
    folder = save_tiny_model(tmp_path, family, hidden_size=80, head_dim=40, vocab_size=515)
    compiled = []
    hook = "jit_post_compile_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **call: compiled.append(call["repr"]))
    runner = BuiltinRunner(make_spec(folder, gpus=1))
    assert compiled
    compiled.clear()
    for count in (1, 2, 3, 16, 17, 24):
        prompts = [[7] * (1 + row) for row in range(count)]
        for sampling in (GREEDY, Sampling(temperature=0.5, top_k=count, top_p=0.5)):
            generate(runner.run, prompts, scattered_tables([30] * count, 4, 512), 3, sampling)
    assert compiled == []


async def test_options_in_bfloat16_compile_nothing_and_leave_plain_orders_alone(
    tmp_path, monkeypatch
):
    # A vocabulary of its own, so that no other test has compiled its sampler.
    folder = save_byte_tokenizer(save_tiny_model(tmp_path, "llama", vocab_size=517))
    bench = await Bench(folder, gpus=1, dtype="bfloat16").open()
    compiled = []
    hook = "jit_post_compile_hook"
    monkeypatch.setattr(triton.knobs.runtime, hook, lambda **call: compiled.append(call["repr"]))
    prompt, draw = random_prompt(200), {"temperature": 1, "top_p": 0.9, "top_k": 50}

    def plain():
        return make_order(prompt, cache_salt="plain", **draw)

    scored = make_order(prompt, top_logprobs=0, prompt_logprobs=True, presence_penalty=100)
    lettered = guided({"regex": "[a-z]{40}"}, prompt, min_p=0.1, logit_bias={516: 100}, **draw)
    # Batches of one shape, so that they round alike.
    expected, *_ = await bench.run(plain(), plain(), plain())
    actual, penalised, letters = await bench.run(plain(), scored, lettered)
    bench.runner.close()

    assert compiled == []
    assert actual.tokens == expected.tokens
    assert len(set(penalised.tokens)) == 12
    assert re.fullmatch("[a-z]{40}", load_tokenizer(folder).decode(letters.tokens))
    tokens = prompt + penalised.tokens
    reference = reference_logits(folder, tokens[:-1]).log_softmax(1)
    logprobs = [each.logprob for each in (*penalised.start.prompt_logprobs, *penalised.logprobs)]
    errors = torch.tensor(logprobs) - reference[range(len(reference)), tokens[1:]]
    assert errors.abs().mean() < 0.05


def test_two_half_gpu_workers_fit_and_reach_their_last_blocks(tiny):
    spec = make_spec(tiny("llama"), kv_cache_tokens=None, gpus=0.5)
    total_bytes = torch.cuda.mem_get_info()[1]
    for runner in [BuiltinRunner(spec), BuiltinRunner(spec)]:
        blocks = runner.memory.total_blocks
        assert 0.3 < blocks * runner.memory.block_bytes / total_bytes < 0.5
        logits = [
            torch.cat(
                [
                    runner.logits([Chunk([3, 4, 5, 6, 7], 0, table, GREEDY)]),
                    runner.logits([Chunk([8], 5, table, GREEDY)]),
                ]
            )
            for table in ([0, 1], [blocks - 1, blocks - 2])
        ]
        assert torch.equal(*logits)
        assert runner.memory.read(blocks - 1) == runner.memory.read(0)
