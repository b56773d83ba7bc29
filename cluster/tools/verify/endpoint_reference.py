"""Another server as the reference."""

from cluster.tools.verify.endpoint import Endpoint
from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.scores import Context, Reply, Score, is_same
from cluster.tools.verify.token_ids import TokenIds

# What a reference draws beyond its next divergence is wasted, so it is asked for this many at once.
_RESTART_TOKENS = 16


class EndpointReference:
    def __init__(self, server: Endpoint, under_test: Endpoint) -> None:
        self.name = f"{server.model} at {server.url}"
        self.context_tokens = server.context_tokens
        self.can_tokenize = server.can_tokenize
        self.has_logprobs = server.has_logprobs
        self.can_score_prompts = server.can_score_prompts
        self._server = server
        self._ids = TokenIds(server if server.can_tokenize else under_test)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._server.tokenize(prompt)

    async def generate(self, context: Context, max_tokens: int, *, may_end: bool) -> Reply:
        scored = self.has_logprobs
        return await self._server.generate(context, max_tokens, scored=scored, may_end=may_end)

    async def score(
        self, context: Context, reply: list[str], *, with_prompt: bool
    ) -> tuple[list[Score], list[Score]]:
        # While the two agree, the reference's own reply has the same context, and needs no ids.
        scores = await self._follow(context, reply) if reply else []
        if isinstance(context, list) and not _draws_all(scores, reply):
            ids = await self._ids.of(reply)
            if self.can_score_prompts:
                echoed = await self._by_echo(context, reply, ids)
                scores = echoed + scores[len(echoed) :]
            else:
                scores += await self._by_restarts(context, reply, ids, len(scores))
        return await self._server.score_prompt(context) if with_prompt else [], scores

    async def _follow(self, context: Context, tokens: list[str]) -> list[Score]:
        """Scores these tokens, up to and with the first that the reference would not draw."""
        own = await self._server.generate(context, len(tokens), scored=True)
        scores: list[Score] = []
        for token, score in zip(tokens, own.scores, strict=False):
            if not is_same(token, score.token):
                # One that is not listed is at most as likely as the last that is.
                logprob = score.top.get(token, min(score.top.values()))
                return [*scores, Score(token, logprob, score.choice, score.top)]
            scores.append(score)
        return scores

    async def _by_echo(self, prompt: list[int], reply: list[str], ids: list[int]) -> list[Score]:
        echoed = (await self._server.score_prompt(prompt + ids))[len(prompt) - 1 :]
        scores = []
        for token, score in zip(reply, echoed, strict=False):
            if not is_same(token, score.token):
                break
            scores.append(score)
        return scores

    async def _by_restarts(
        self, prompt: list[int], reply: list[str], ids: list[int], start: int
    ) -> list[Score]:
        """After each divergence, the reference starts again from the endpoint's tokens."""
        scores: list[Score] = []
        while (done := start + len(scores)) <= len(ids) and done < len(reply):
            more = await self._follow(prompt + ids[:done], reply[done : done + _RESTART_TOKENS])
            if not more:
                break
            scores += more
        return scores


def _draws_all(scores: list[Score], reply: list[str]) -> bool:
    return sum(is_same(each.token, each.choice) for each in scores) == len(reply)
