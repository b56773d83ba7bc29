"""Prompts whose replies depend on the KV of earlier tokens."""

import random

from cluster.tools.doctor.smoke.client import Client

_WORDS = (
    "air apple bell book bridge candle city cloud day door earth field fire food forest garden "
    "glass hand harbour horse idea island king lake land letter market moon name night paper river "
    "road salt ship silver snow stone sun table tower train valley water wind window winter wolf"
)
_CUE_TOKENS = 8


async def recall_prompts(client: Client, model: str, count: int, tokens: int) -> list[list[int]]:
    """Each is a list of random words, and then a few of them again, from another part each time.

    A model goes on by copying what followed those few, which it can only read from the KV cache.
    """
    prompts = []
    for number in range(count):
        text = " ".join(random.Random(number).choices(_WORDS.split(), k=tokens))
        answer = await client.ask("/tokenize", {"model": model, "prompt": text})
        listed = answer["tokens"][: tokens - _CUE_TOKENS]
        cue_at = 1 + len(listed) * number // (count + 1)
        prompts.append(listed + listed[cue_at : cue_at + _CUE_TOKENS])
    return prompts
