"""How long replies have been lately."""

_ASSUMED_TOKENS = 256
_REMEMBERED_REPLIES = 100


class ReplyLengths:
    def __init__(self) -> None:
        self.mean_tokens: float = _ASSUMED_TOKENS
        self._replies = 1

    def add(self, tokens: int) -> None:
        self._replies = min(self._replies + 1, _REMEMBERED_REPLIES)
        self.mean_tokens += (tokens - self.mean_tokens) / self._replies
