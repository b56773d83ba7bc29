"""The command, on split `builtin` stacks with tiny seeded models."""

import json
import math
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from protocol.model import load_tokenizer
from tests.cluster.tools.verify.checkpoints import noise, save_altered
from tests.support.api_stack import WEATHER, ApiStack
from tests.support.dialect_models import save_dialect_model
from tests.support.stack import Stack
from tests.support.tiny_models import reference_logits, reference_tokens, save_tiny_model
from tests.support.workers import worker_spec

pytestmark = pytest.mark.asyncio(loop_scope="package")


async def test_a_split_stack_passes_on_the_built_in_prompts(stack, model, report):
    found = await report(stack.url, model, "--max-tokens", 4, "--min-hand-offs", 20, rows=None)
    assert (found["passed"], found["gaps"], found["divergences"]) == (True, [], [])
    assert found["paths"]["hand_offs"] == found["prompts"]
    assert found["reply_tokens"]["tokens"] == 4 * found["prompts"]
    assert found["prompt_tokens"]["tokens"] > 3000


async def test_a_second_run_moves_as_much_kv_as_the_first(stack, report):
    first, second = [await report(stack.url, stack.url) for _ in range(2)]
    assert first["paths"]["transferred_tokens"] == second["paths"]["transferred_tokens"] > 64


async def test_perturbed_weights_fail_with_the_figures_that_transformers_gives(
    perturbed, perturbed_model, model, report
):
    text = "the open land and a good river"
    found = await report(perturbed.url, model, "--max-tokens", 40, rows=[text])
    prompt = load_tokenizer(model).encode(text).ids
    tokens = prompt + reference_tokens(perturbed_model, prompt, 40)
    ours, theirs = (
        reference_logits(m, tokens)[:-1].log_softmax(1) for m in (perturbed_model, model)
    )
    agrees = ours.argmax(1) == theirs.argmax(1)
    start = len(prompt) - 1
    for key, part in (("prompt_tokens", slice(start)), ("reply_tokens", slice(start, None))):
        own, other = (each[range(len(each)), tokens[1:]][part] for each in (ours, theirs))
        figures = found[key]
        assert figures["tokens"] == len(own)
        assert figures["agreement"] == pytest.approx(agrees[part].float().mean().item())
        assert figures["perplexity"] == pytest.approx(math.exp(-own.mean()), 1e-3)
        change = math.expm1((other - own).mean())
        assert figures["perplexity_change"] == pytest.approx(change, abs=1e-4)
        assert figures["mean_logprob_distance"] >= (own - other).abs().mean() > 0.01
    (divergence,) = found["divergences"]
    at = start + divergence["position"]
    assert agrees[start:].tolist().index(False) == divergence["position"]
    margin = theirs[at].max() - theirs[at, tokens[at + 1]]
    assert divergence["margin"] == pytest.approx(margin.item(), abs=1e-3)
    assert not found["passed"]


async def test_a_fault_in_the_decode_worker_alone_fails(model, tmp_path, report):
    served = shutil.copytree(model, tmp_path / "served")
    async with Stack(worker_spec(served, "prefill", "builtin"), split="always") as stack:
        faulty = save_altered(model, tmp_path / "faulty", noise(0.001))
        (faulty / "model.safetensors").replace(served / "model.safetensors")
        await stack.add_worker(worker_spec(served, "decode", "builtin"))
        found = await report(stack.url, model)
    # Scoring by echo alone would have seen nothing.
    assert {each.split(":")[0] for each in found["failures"]} == {"Replies"}


async def test_a_looser_tolerance_passes_small_noise_and_a_flag_wins_over_it(
    model, tmp_path, stack, report
):
    noisy = save_altered(model, tmp_path / "noisy", noise(0.01))
    assert not (await report(stack.url, noisy))["passed"]
    assert (await report(stack.url, noisy, "--tolerance", "fp8"))["passed"]
    found = await report(stack.url, noisy, "--tolerance", "fp8", "--max-distance", 0.001)
    assert ["--max-distance 0.001" in each for each in found["failures"]] == [True, True]


async def test_tokens_that_are_spelled_alike_are_told_apart(tmp_path, report):
    # Here a letter is a piece and a byte, and a fifth of the ids have no token at all.
    folder = save_tiny_model(save_dialect_model(tmp_path, "mistral"), "mistral")
    async with ApiStack(folder, "builtin") as stack:
        found = await report(stack.url, folder, "--max-tokens", 24)
    assert (found["passed"], found["reply_tokens"]["tokens"]) == (True, 72)


async def test_a_chat_with_tools_and_parts_is_tokenised_alike(stack, model, report):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "good day"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "sun"},
    ]
    found = await report(stack.url, model, rows=[{"messages": messages, "tools": [WEATHER]}])
    assert found["passed"]
    assert found["prompt_tokens"]["tokens"] > len(json.dumps(WEATHER)) / 2


async def test_another_chat_template_fails(stack, model, tmp_path, report):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("<|im_start|>human {{ messages[0].content }}")
    found = await report(stack.url, other)
    (mismatch,) = found["mistokenized"]
    assert (mismatch["prompt"], mismatch["position"]) == ("prompts.jsonl, line 3", 1)
    assert (found["passed"], found["reply_tokens"]["tokens"]) == (False, 24)
    assert (await report(stack.url, other, "--max-mistokenized", 1))["passed"]


async def test_text_alone_is_compared_up_to_the_first_difference(stack, perturbed, model, report):
    same, other = [await report(s.url, model, "--text-only") for s in (stack, perturbed)]
    assert (same["passed"], same["reply_tokens"]["tokens"]) == (True, 36)
    assert (same["reply_tokens"]["perplexity"], same["prompt_tokens"]) == (None, None)
    assert "Log probabilities" in same["gaps"][0]
    assert not other["passed"]
    assert other["reply_tokens"]["tokens"] < 36


async def test_an_adapter_is_applied_to_the_reference(model, tmp_path, stack, report):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(model, tmp_path / "merged"))
    flags = model, "--reference-adapter", tmp_path / "adapter"
    async with ApiStack(tmp_path / "merged", "builtin") as merged:
        assert (await report(merged.url, *flags))["passed"]
    assert not (await report(stack.url, *flags))["passed"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks weights, such as model.norm"),
        (lambda weights: weights["model.norm.weight"].fill_(math.nan), "computes NaN"),
        (None, "transformers cannot load"),
    ],
)
async def test_a_broken_reference_judges_nothing(stack, model, tmp_path, complaint, damage, cause):
    folder = shutil.copytree(model, tmp_path / "broken")
    (folder / "model.safetensors").unlink()
    if damage:
        damage(weights := load_file(model / "model.safetensors"))
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    assert cause in await complaint(stack.url, folder)
