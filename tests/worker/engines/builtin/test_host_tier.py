from tests.support.stack import Stack
from tests.support.tiny_models import reference_tokens, save_tiny_model
from tests.support.waiting import eventually
from tests.support.word_model import save_word_tokenizer
from tests.support.workers import random_prompt, worker_spec
from tests.worker.engines.builtin.helpers import ON_GPU

DEVICE = {"gpus": 0.2, "dtype": "float32"} if ON_GPU else {}


async def test_a_prefix_that_came_back_is_handed_off_and_gives_transformers_tokens(tmp_path):
    model = save_word_tokenizer(save_tiny_model(tmp_path, "llama"))
    pools = {"prefill": {"host_kv_cache_gib": 0.002}, "decode": {}}
    specs = [
        worker_spec(model, role, "builtin", pool=pool | {"kv_cache_tokens": 256}, **DEVICE)
        for role, pool in pools.items()
    ]
    async with Stack(*specs, split="always") as stack:
        prompts = [random_prompt(100, seed) for seed in range(5)]
        for prompt in prompts:
            await stack.greedy(prompt)
        await eventually(lambda: stack.load("prefill").host_blocks >= 18)
        for prompt in prompts[:2]:
            again = await stack.greedy(prompt, 20)
            assert again.tokens == reference_tokens(model, prompt, 20)
            assert (again.cached_tokens, again.trace["transferred_tokens"]) == (96, 100)
        assert stack.load("prefill").restored_tokens == 2 * 96
        await stack.wait_until_idle()
