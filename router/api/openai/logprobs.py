"""Log probabilities in OpenAI's two layouts."""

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
