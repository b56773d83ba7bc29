"""One greedy prompt gives one text on every protocol, even if its decode worker dies midway."""

import asyncio
from functools import partial
from unittest import mock

import pytest
import pytest_asyncio

from tests.support.api_stack import HELLO, ApiStack
from tests.support.kserve import WITH_GRPC, grpc_address, infer_request, kserve_client, text_of
from tests.support.stack import MODEL
from tests.support.waiting import eventually
from tests.support.workers import worker_spec
from worker.engines.sim.settings import SimSettings

pytestmark = pytest.mark.asyncio(loop_scope="module")

# What the word model's template makes of HELLO.
PROMPT = "user: good day assistant:"
TOKENS, STEP_MS = 60, 2
GREEDY = {"temperature": 0, "max_tokens": TOKENS}
TRITON = f"/v2/models/{MODEL}"


async def post(stack, path, body):
    status, reply = await stack.post(path, body)
    assert status == 200, reply
    return reply


async def chat(stack, stream):
    reply = await (stack.gathered_chat if stream else stack.chat)(**GREEDY)
    return reply.choices[0].message.content


async def completions(stack, stream):
    reply = await post(stack, "/v1/completions", {"prompt": PROMPT, "stream": stream} | GREEDY)
    return "".join(each["choices"][0]["text"] for each in (reply[:-1] if stream else [reply]))


async def responses(stack, stream):
    reply = await stack.client.responses.create(
        model=MODEL, input=HELLO, temperature=0, max_output_tokens=TOKENS, stream=stream
    )
    if not stream:
        return reply.output_text
    return "".join([e.delta async for e in reply if e.type == "response.output_text.delta"])


async def anthropic(stack, stream):
    reply = await post(stack, "/v1/messages", {"messages": HELLO, "stream": stream} | GREEDY)
    if not stream:
        return reply["content"][0]["text"]
    return "".join(e["delta"]["text"] for e in reply if e["type"] == "content_block_delta")


async def triton_generate(stack, stream):
    path = f"{TRITON}/generate_stream" if stream else f"{TRITON}/generate"
    reply = await post(stack, path, {"text_input": PROMPT, "max_tokens": TOKENS})
    return "".join(e["text_output"] for e in (reply if stream else [reply])).removeprefix(PROMPT)


async def triton_infer(stack):
    inputs = [
        {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": [PROMPT]},
        {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1], "data": [TOKENS]},
    ]
    reply = await post(stack, f"{TRITON}/infer", {"inputs": inputs})
    return reply["outputs"][0]["data"][0].removeprefix(PROMPT)


async def triton_grpc(stack, stream):
    request = infer_request(MODEL, PROMPT, max_tokens=TOKENS, stream=stream)
    async with kserve_client(grpc_address(stack)) as client:
        if not stream:
            return text_of(await client.infer(request)).removeprefix(PROMPT)
        replies = [each.infer_response async for each in client.stream(request)]
    return "".join(text_of(each) for each in replies if each.outputs)


async def tgi(stack, stream):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}}
    reply = await post(stack, "/generate_stream" if stream else "/generate", body)
    return "".join(e["token"]["text"] for e in reply) if stream else reply["generated_text"]


CLIENTS = {"triton_infer-whole": triton_infer} | {
    f"{ask.__name__}-{'streamed' if stream else 'whole'}": partial(ask, stream=stream)
    for ask in (chat, completions, responses, anthropic, triton_generate, triton_grpc, tgi)
    for stream in (False, True)
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(word_model):
    async with ApiStack(word_model, step_ms=STEP_MS, **WITH_GRPC) as stack:
        yield stack


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def expected(stack):
    text = await chat(stack, stream=False)
    assert len(text.split()) == TOKENS
    return text


@pytest.mark.parametrize("ask", CLIENTS.values(), ids=CLIENTS)
async def test_the_text_is_the_same_with_and_without_a_kill(stack, expected, word_model, ask):
    # A completion continues its prompt, and so starts with a space.
    assert (await ask(stack)).removeprefix(" ") == expected
    dispatcher = stack.router.model.dispatcher
    with mock.patch.object(dispatcher, "submit", wraps=dispatcher.submit) as submit:
        reply = asyncio.create_task(ask(stack))
        await eventually(lambda: submit.called and len(submit.call_args.args[0].generated) >= 5)
    (state,) = submit.call_args.args
    victim = stack.worker("decode")
    assert state.trace.decode_worker == victim.worker_id
    stack.workers.remove(victim)
    await victim.close()
    sim = SimSettings(step_ms=STEP_MS, prefill_tokens_per_s=1e9)
    await stack.add_worker(worker_spec(word_model, "decode", sim=sim))
    assert (await reply).removeprefix(" ") == expected
    assert state.trace.migrations == 1
    await stack.wait_until_idle()
