"""A short session that is played on the real library, recorded, and replayed without a GPU.

To record it again, run test_real_library.py on a GPU with BATON_RECORD_VLLM set to a file's path,
and put that file in place of recorded.json.
"""

import json
from collections import deque
from pathlib import Path
from types import SimpleNamespace as Fields

import msgspec

from protocol import worker_pb2 as pb
from protocol.block_keys import block_keys, root_key
from tests.support.waiting import eventually
from tests.support.workers import BLOCK_TOKENS, hand_off, make_order, random_prompt
from tests.worker.engines.vllm.fake import FakeLlm, output

RECORDED = Path(__file__).with_name("recorded.json")
ADAPTER = "tuned"
# As small as the context allows, so that a few prompts evict the first.
KV_CACHE_TOKENS = 1024


async def play(prefill, decode):
    prompt = random_prompt(2 * BLOCK_TOKENS + 3, seed=1)
    first, rest = await hand_off(prefill, decode, prompt, max_tokens=5, top_logprobs=2)
    assert (len(first.logprobs), len(rest.logprobs)) == (1, 4)
    for token, scored in zip(rest.tokens, rest.logprobs, strict=True):
        assert (scored.top_token_ids[0], scored.top_logprobs[0]) == (token, scored.logprob)
    assert rest.starts[0].transferred_tokens == len(prompt)
    expected = set(block_keys(prompt, BLOCK_TOKENS, root_key()))
    await eventually(lambda: prefill.cached_keys == decode.cached_keys == expected)
    # A salt that is spelled like the adapter must not share its blocks.
    for salt, adapter in ((ADAPTER, ""), ("", ADAPTER), ("b", ADAPTER)):
        order = make_order(prompt, cache_salt=salt, max_tokens=2)
        order.adapter = adapter
        assert (await decode.run(order)).starts[0].cached_tokens == 0
        expected |= set(block_keys(prompt, BLOCK_TOKENS, root_key(salt, adapter)))
        await eventually(lambda: decode.cached_keys == expected)  # noqa: B023
    scored = await decode.run(
        make_order(prompt[:6], max_tokens=1, top_logprobs=1, prompt_logprobs=True)
    )
    assert len(scored.starts[0].prompt_logprobs) == 5
    longest = random_prompt(KV_CACHE_TOKENS - 2)
    assert (await decode.run(make_order(longest, max_tokens=1))).ending.reason == pb.Ending.LENGTH
    expected = set(block_keys(longest, BLOCK_TOKENS, root_key()))
    await eventually(lambda: decode.cached_keys == expected)


def record(monkeypatch, runtime):
    """Returns the list that the runtime's requests, outputs and KV events will be added to."""
    entries = []
    generate, kv_events = runtime.generate, runtime.kv_events

    def scores(entries):
        return entries and [each and {t: p.logprob for t, p in each.items()} for each in entries]

    async def recording_generate(*arguments):
        entries.append(["request", len(arguments[2])])
        async for each in generate(*arguments):
            completion = each.outputs[0]
            fields = {
                "token_ids": list(completion.token_ids),
                "finish_reason": completion.finish_reason,
                "logprobs": scores(completion.logprobs),
                "prompt_logprobs": scores(each.prompt_logprobs),
                "num_cached_tokens": each.num_cached_tokens,
                "kv_transfer_params": each.kv_transfer_params,
            }
            entries.append(["output", fields])
            yield each

    async def recording_events():
        async for number, batch in kv_events():
            entries.append(["events", number, msgspec.msgpack.decode(batch)])
            yield number, batch

    monkeypatch.setattr(runtime, "generate", recording_generate)
    monkeypatch.setattr(runtime, "kv_events", recording_events)
    return entries


class ReplayingLlm(FakeLlm):
    def __init__(self, args, stats, engines):
        super().__init__(args, stats, engines)
        role = "prefill" if args.kv_transfer_config.kv_role == "kv_producer" else "decode"
        self._entries = deque(json.loads(RECORDED.read_text())[role])

    async def generate(self, prompt, params, request_id, **options):
        assert self._entries.popleft() == ["request", len(prompt["tokens"])]
        outputs = []
        while self._entries and self._entries[0][0] != "request":
            match self._entries.popleft():
                case "events", number, batch:
                    self.events.put_nowait((number, msgspec.msgpack.encode(batch)))
                case "output", fields:
                    for key in ("logprobs", "prompt_logprobs"):
                        fields[key] = fields[key] and [_scores(each) for each in fields[key]]
                    outputs.append(output(**fields))
        for each in outputs:
            yield each


def _scores(entry):
    return entry and {int(token): Fields(logprob=value) for token, value in entry.items()}
