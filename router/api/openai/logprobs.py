"""Log probabilities in OpenAI's two layouts, and those of a prompt in vLLM's."""

from router.generation.delta import Scored
from router.generation.options import Json
from router.text.vocabulary import Vocabulary

# JSON has no infinity; this is what OpenAI gives for an impossible token.
_LEAST_LOGPROB = -9999.0


def chat_logprobs(scores: list[Scored], vocabulary: Vocabulary) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        text, data = vocabulary.spelling(token)
        return {"token": text, "logprob": max(_LEAST_LOGPROB, logprob), "bytes": list(data)}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
        for each in scores
    ]


def prompt_logprobs(
    scores: list[Scored], top_count: int, vocabulary: Vocabulary
) -> list[Json | None]:
    """`scores` begin at the prompt's second token, as nothing comes before the first."""

    def entry(token: int, logprob: float, rank: int | None) -> Json:
        text = vocabulary.spelling(token)[0]
        return {"logprob": max(_LEAST_LOGPROB, logprob), "rank": rank, "decoded_token": text}

    def position(scored: Scored) -> Json:
        # Workers do not report the rank of a token that is not among the alternatives.
        entries = {str(scored.token): entry(scored.token, scored.logprob, None)}
        for rank, (token, logprob) in enumerate(scored.top, 1):
            if rank <= top_count or token == scored.token:
                entries[str(token)] = entry(token, logprob, rank)
        return entries

    return [None, *map(position, scores)]


def completion_logprobs(scores: list[Scored], vocabulary: Vocabulary) -> Json:
    # One loop with few calls, as a stream comes here for each of its tokens.
    texts, offsets, logprobs, alternatives = [], [], [], []
    for token, offset_chars, logprob, top in scores:
        # With the drawn token. Of two tokens that read alike, the likelier stays.
        by_text: dict[str, float] = {}
        for each, value in (*top, (token, logprob)):
            if (text := vocabulary.spelling(each)[0]) not in by_text:
                by_text[text] = value if value > _LEAST_LOGPROB else _LEAST_LOGPROB
        texts.append(vocabulary.spelling(token)[0])
        offsets.append(offset_chars)
        logprobs.append(max(_LEAST_LOGPROB, logprob))
        alternatives.append(by_text)
    return {
        "tokens": texts,
        "text_offset": offsets,
        "token_logprobs": logprobs,
        "top_logprobs": alternatives,
    }
