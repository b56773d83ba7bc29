"""transformers' continuous batching on the same card, offline and in bfloat16."""

import torch
import transformers

from benchmarks.llama_8b import CONFIG, random_prompt

# Tokens in, tokens out, and requests. Without FlashAttention, larger loads take it minutes.
LOADS = [(1000, 128, 32), (2048, 128, 16)]


def tokens_per_s(
    model: transformers.PreTrainedModel, prompt_tokens: int, max_tokens: int, requests: int
) -> int:
    config = transformers.GenerationConfig(max_new_tokens=max_tokens, eos_token_id=-1)
    prompts = [random_prompt(prompt_tokens) for _ in range(requests)]
    outputs = model.generate_batch(prompts, config, progress_bar=False)
    tokens = sum(len(each.generated_tokens) for each in outputs.values())
    if tokens != requests * max_tokens:
        raise RuntimeError(f"transformers gave {tokens} tokens")
    # From its first request's start, which leaves out the making of its cache.
    began_s, ended_s = zip(*(each.lifespan for each in outputs.values()), strict=True)
    return round(tokens / (max(ended_s) - min(began_s)))


def measure() -> dict:
    # cuDNN plans anew for each shape, and here every step has another.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**CONFIG)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    figures = {f"bf16_{load[0]}_{load[1]}": tokens_per_s(model, *load) for load in LOADS}
    has_flash = transformers.utils.is_flash_attn_2_available()
    setting = {"version": transformers.__version__, "has_flash_attention": has_flash}
    return {"transformers": figures | setting}
