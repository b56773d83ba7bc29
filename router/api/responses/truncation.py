"""`truncation: auto`: drops the oldest messages of a conversation that is too long."""

from bisect import bisect_left

from msgspec.structs import replace

from protocol.errors import RequestError
from router.generation.budget import Claim
from router.generation.generation import Generation
from router.generation.messages import Message, text_of
from router.generation.request import ChatRequest
from router.served_model import ServedModel
from router.tenants.tenant import Tenant
from router.text.codec import TooManyTokens, TooMuchText

# The part of the context that is kept for a reply with no `max_output_tokens`.
_REPLY_SHARE = 1 / 8
_INSTRUCTION_ROLES = ("system", "developer")


def generate_truncated(
    model: ServedModel, chat: ChatRequest, tenant: Tenant, claim: Claim
) -> Generation:
    context_tokens = model.spec.max_context_tokens
    room_tokens = context_tokens - (chat.max_tokens or int(context_tokens * _REPLY_SHARE))
    body_bytes = claim.size_bytes
    # Most conversations fit, and this way they are tokenised once, through the prompt cache.
    try:
        generation = model.generate(chat, tenant, claim)
        if generation.prompt_tokens <= room_tokens:
            return generation
    except RequestError as error:
        if error.code != "context_length_exceeded":
            raise
    claim.resize(body_bytes)

    def fits(cut: int) -> bool:
        try:
            tokens = model.preprocessor.chat_prompts.tokens(_from(chat, cut), context_tokens)
        except (TooManyTokens, TooMuchText):
            return False
        return len(tokens) <= room_tokens

    # A token has about four characters, so a step is about a quarter of the context.
    cuts = _cuts(chat.messages, step_chars=context_tokens)
    # If none leaves enough room, the last is tried all the same, and may be refused.
    cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)]
    return model.generate(_from(chat, cut), tenant, claim)


def _cuts(messages: list[Message], step_chars: int) -> list[int]:
    """The places where the conversation may resume. None parts a tool's result from its call.

    They are a step apart, counted from the start. As a conversation grows, it is therefore cut at
    the same place for many turns, and those turns share a prefix in the KV cache.
    """
    cuts, last_place, chars = [0], 0, 0
    for at, message in enumerate(messages):
        if message.role in _INSTRUCTION_ROLES:
            continue
        if message.role == "user" or (
            message.tool_calls and at and messages[at - 1].role == "tool"
        ):
            last_place = at
            if chars >= step_chars:
                cuts.append(at)
                chars = 0
        chars += len(text_of(message.content))
        chars += sum(len(str(call.function.arguments)) for call in message.tool_calls or [])
    return cuts if cuts[-1] == last_place else [*cuts, last_place]


def _from(chat: ChatRequest, cut: int) -> ChatRequest:
    """Instructions stay. A cut within a run of tool calls keeps the request that began the run."""
    messages = chat.messages
    asked_at = next((at for at in range(cut, -1, -1) if messages[at].role == "user"), None)
    kept = [
        message
        for at, message in enumerate(messages)
        if at >= cut or at == asked_at or message.role in _INSTRUCTION_ROLES
    ]
    return replace(chat, messages=kept)
