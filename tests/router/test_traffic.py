"""Canaries: one name, split between models by share."""

import asyncio
from collections import Counter

import pytest

from router.generation.messages import Message
from router.generation.request import ChatRequest, CompletionRequest
from router.traffic import conversation_key, rank_sides
from tests.support.models_stack import ModelsStack
from tests.support.waiting import eventually


def key_of(request, tenant="", session_id=None):
    return conversation_key(request, tenant, session_id)


def chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return ChatRequest(messages=[Message(*each) for each in zip(roles, texts, strict=False)])


KEYS = [key_of(chat("be brief", f"question {n}")) for n in range(3000)]


@pytest.mark.parametrize("shares", [{"a": 0.9, "b": 0.1}, {"a": 0.2, "b": 0.3, "c": 0.5, "d": 0}])
def test_each_side_gets_its_share_whatever_the_order_in_the_file(shares):
    sides = [rank_sides(shares, key)[0] for key in KEYS]
    found = {side: Counter(sides)[side] / len(KEYS) for side in shares}
    assert found == pytest.approx(shares, abs=0.025)
    assert "d" not in sides
    assert sides == [rank_sides(dict(reversed(shares.items())), key)[0] for key in KEYS]


def test_a_growing_share_only_gains_conversations():
    moved = set()
    for share in (0, 0.01, 0.5, 0.99, 1):
        now = {key for key in KEYS if rank_sides({"a": 1 - share, "b": share}, key)[0] == "b"}
        assert now >= moved
        moved = now
    assert len(moved) == len(KEYS)


def test_a_conversation_keeps_its_key_as_it_grows():
    assert key_of(chat("s", "hi")) == key_of(chat("s", "hi", "hello", "and then?"))
    assert (
        len({key_of(chat("s", "hi")), key_of(chat("t", "hi")), key_of(chat("s", "hi"), "b")}) == 3
    )
    for opening, more in (("word " * 60, "more"), (list(range(64)), [7])):
        first, later = (CompletionRequest(prompt=each) for each in (opening, opening + more))
        assert key_of(first) == key_of(later)
    assert key_of(chat("s", "hi"), session_id="1") == key_of(chat("cut", "short"), session_id="1")
    assert key_of(chat("s", "hi"), session_id="1") != key_of(chat("s", "hi"), session_id="2")


@pytest.mark.heavy
async def test_a_canary_goes_from_none_to_all_under_load_on_two_routers(word_model):
    document = {"model": str(word_model), "served_name": "chat", "models": {"chat": {}, "next": {}}}
    first, second = ModelsStack(document), ModelsStack(document, without_workers=["chat", "next"])
    async with first, second:
        for model, worker in zip(second.router.models, first.workers, strict=True):
            model.connect([worker.address])
        await eventually(lambda: all(each.takes_requests for each in second.router.models))
        share = 0
        turns = {n: [] for n in range(24)}

        async def converse(n):
            messages = [{"role": "user", "content": f"w{100 + n} " * 40}]
            while not turns[n] or turns[n][-1][0] < 1:
                began_at, router = share, (first, second)[len(turns[n]) % 2]
                status, reply = await router.chat("chat", messages=messages)
                assert status == 200, reply
                if began_at == share:
                    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                    turns[n].append((share, reply["model"], cached))
                answer = reply["choices"][0]["message"]["content"]
                messages += [{"role": "assistant", "content": answer}, messages[0]]

        load = asyncio.gather(*map(converse, turns))
        for share in (0, 0.25, 0.6, 1):
            for stack in (first, second):
                stack.router.models.set_traffic({"chat": {"chat": 1 - share, "next": share}})
            await eventually(
                lambda share=share: (
                    load.done()
                    or all([at for at, _, _ in each].count(share) > 1 for each in turns.values())
                )
            )
        await load
    on_canary = Counter()
    for each in turns.values():
        sides = {(at, side) for at, side, _ in each}
        assert len(sides) == 4, "a conversation changed sides while the shares stayed the same"
        on_canary.update(at for at, side in sides if side == "next")
        order = [side for _, side, _ in each]
        assert order == sorted(order)
        # Only its first turn on each side finds nothing cached.
        assert [cached for _, _, cached in each].count(0) <= 2
    assert 0 == on_canary[0] < on_canary[0.25] < on_canary[0.6] < on_canary[1] == len(turns)


@pytest.mark.heavy
async def test_a_side_without_workers_is_passed_over_unless_a_request_would_wake_it(word_model):
    document = {
        "model": str(word_model),
        "models": {"old": {}, "new": {}, "retired": {}},
        "traffic": {"chat": {"retired": 0, "old": 0.001, "new": 0.999}},
    }
    async with ModelsStack(document, without_workers=["new"]) as stack:
        assert (await stack.chat("chat"))[1]["model"] == "old"
        new = stack.router.models["new"].dispatcher
        new.waking.may_wake = True
        waiting = asyncio.create_task(stack.chat("chat"))
        await eventually(lambda: new.waiting_requests)
        await stack.add_worker(stack.blueprint.pools[1])
        assert (await waiting)[1]["model"] == "new"
        stack.router.models.set_traffic({"chat": {"old": 0.5, "new": 0.5}})
        replies = [await stack.chat("chat", headers={"X-Session-Id": str(n)}) for n in range(12)]
        assert {reply["model"] for _, reply in replies} == {"old", "new"}
