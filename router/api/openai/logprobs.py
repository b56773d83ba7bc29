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
    def alternatives(scored: Scored) -> dict[str, float]:
        """With the drawn token. Of two tokens that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in [*scored.top, (scored.token, scored.logprob)]:
            top.setdefault(vocabulary.spelling(token)[0], max(_LEAST_LOGPROB, logprob))
        return top

    return {
        "tokens": [vocabulary.spelling(each.token)[0] for each in scores],
        "text_offset": [each.offset_chars for each in scores],
        "token_logprobs": [max(_LEAST_LOGPROB, each.logprob) for each in scores],
        "top_logprobs": list(map(alternatives, scores)),
    }
