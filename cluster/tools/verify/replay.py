"""Replays prompts through an endpoint, and has the reference judge the endpoint's own tokens."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from cluster.tools.report.output import Progress
from cluster.tools.verify.contexts import Contexts, Mistokenized
from cluster.tools.verify.endpoint import Endpoint
from cluster.tools.verify.findings import Divergence, Findings, Paths
from cluster.tools.verify.positions import END, Position, compare_scores, compare_text
from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.reference import Reference
from cluster.tools.verify.scores import Context, Reply
from cluster.tools.verify.tally import Tally
from cluster.tools.verify.thresholds import Thresholds
from protocol.errors import SetupError

Result = TypeVar("Result")


@dataclass(frozen=True)
class ReplaySettings:
    max_tokens: int
    concurrency: int
    text_only: bool = False


@dataclass
class _Case:
    prompt: Prompt
    context: Context = ""
    reply: Reply = field(default_factory=lambda: Reply("", 0))


class Replay:
    """For one run."""

    def __init__(
        self,
        endpoint: Endpoint,
        reference: Reference,
        settings: ReplaySettings,
        thresholds: Thresholds,
    ) -> None:
        self.is_scored = endpoint.has_logprobs and reference.has_logprobs and not settings.text_only
        self._scores_prompts = (
            self.is_scored and endpoint.can_score_prompts and reference.can_score_prompts
        )
        self._endpoint = endpoint
        self._reference = reference
        self._settings = settings
        self._thresholds = thresholds
        self._contexts = Contexts(endpoint, reference, settings.max_tokens)
        self._replies = Tally(thresholds.near_tie)
        self._prompts = Tally(thresholds.near_tie)
        self._unjudged_tokens = 0

    async def run(self, prompts: Sequence[Prompt]) -> Findings:
        cases = [_Case(prompt) for prompt in prompts]
        mismatches = await self._for_each("Tokenising", cases, self._tokenize)
        cases = [case for case, mismatch in zip(cases, mismatches, strict=True) if not mismatch]
        # All replies first: they then share batches, and no echo has put their prompts in a cache.
        await self._for_each("Generating", cases, self._generate)
        divergences = await self._for_each("Comparing", cases, self._compare)
        traces = [case.reply.trace for case in cases if case.reply.trace]
        paths = Paths.of(traces) if traces else None
        return Findings(
            url=self._endpoint.url,
            model=self._endpoint.model,
            reference=self._reference.name,
            prompts=len(prompts),
            thresholds=self._thresholds,
            reply_tokens=self._replies.figures(),
            prompt_tokens=self._prompts.figures(),
            divergences=list(filter(None, divergences)),
            mistokenized=list(filter(None, mismatches)),
            paths=paths,
            gaps=self._missing_abilities() + self._missed_paths(cases, paths),
        )

    async def _tokenize(self, case: _Case) -> Mistokenized | None:
        context = await self._contexts.of(case.prompt)
        if isinstance(context, Mistokenized):
            return context
        case.context = context
        return None

    async def _generate(self, case: _Case) -> None:
        max_tokens = self._settings.max_tokens
        case.reply = await self._endpoint.generate(case.context, max_tokens, scored=self.is_scored)

    async def _compare(self, case: _Case) -> Divergence | None:
        positions = await (self._by_scores(case) if self.is_scored else self._by_text(case))
        self._replies.add(positions)
        return Divergence.first(case.prompt.name, positions, self._thresholds.near_tie)

    async def _by_scores(self, case: _Case) -> list[Position]:
        scores = case.reply.scores
        of_prompt, of_reply = await self._reference.score(
            case.context, [each.token for each in scores], with_prompt=self._scores_prompts
        )
        if of_prompt:
            own = await self._endpoint.score_prompt(case.context)
            self._prompts.add(compared := compare_scores(own, of_prompt))
            self._unjudged_tokens += len(own) - len(compared)
        positions = compare_scores(scores, of_reply)
        self._unjudged_tokens += len(scores) - len(positions)
        if self._has_ended(case.reply) and sum(each.agrees for each in positions) == len(scores):
            # Check the reply's end too, or a server that stops too soon would pass.
            max_tokens = case.reply.tokens + 2
            own_reply = await self._reference.generate(case.context, max_tokens, may_end=True)
            if own_reply.tokens == max_tokens:
                positions.append(Position(END, own_reply.scores[len(positions)].token))
        return positions

    async def _by_text(self, case: _Case) -> list[Position]:
        text, has_ended = case.reply.text, self._has_ended(case.reply)
        max_tokens = self._settings.max_tokens
        own_reply = await self._reference.generate(case.context, max_tokens, may_end=has_ended)
        if self._has_ended(own_reply) and not has_ended:
            # Only the endpoint was able to run past its end.
            text = text[: len(own_reply.text)]
        return compare_text(text, own_reply)

    def _has_ended(self, reply: Reply) -> bool:
        return reply.tokens < self._settings.max_tokens

    async def _for_each(
        self, what: str, cases: list[_Case], work: Callable[[_Case], Awaitable[Result]]
    ) -> list[Result]:
        progress = Progress(what, len(cases))
        slots = asyncio.Semaphore(self._settings.concurrency)

        async def attempt(case: _Case) -> Result:
            async with slots:
                try:
                    result = await work(case)
                except SetupError as error:
                    raise SetupError(f"{case.prompt.name}: {error}") from None
            progress.advance()
            return result

        tasks = [asyncio.create_task(attempt(case)) for case in cases]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _missing_abilities(self) -> list[str]:
        sides: dict[str, Endpoint | Reference] = {
            "the endpoint": self._endpoint,
            "the reference": self._reference,
        }

        def lacking(has: Callable[[Endpoint | Reference], bool]) -> str:
            return " or ".join(name for name, side in sides.items() if not has(side))

        gaps = []
        if not self.is_scored:
            who = lacking(lambda side: side.has_logprobs)
            why = f"not returned by {who}" if who else "--text-only"
            unit = "" if self._reference.has_logprobs else ", in words"
            gaps.append(
                f"Log probabilities and perplexity ({why}). "
                f"Text was compared{unit}, up to each reply's first difference"
            )
        elif who := lacking(lambda side: side.can_score_prompts):
            gaps.append(f"The prompts' own tokens (no echo with logprobs from {who})")
        if who := lacking(lambda side: side.can_tokenize):
            gaps.append(f"Tokenising and chat templates (no /tokenize at {who})")
        if self._contexts.has_flattened:
            gaps.append("Chat: the built-in chats could not be rendered, and went as plain text")
        return gaps

    def _missed_paths(self, cases: list[_Case], paths: Paths | None) -> list[str]:
        gaps = []
        if self._unjudged_tokens:
            gaps.append(f"{self._unjudged_tokens:,} tokens that the reference could not score")
        if ended := sum(self._has_ended(case.reply) for case in cases):
            gaps.append(f"The full length of {ended:,} replies (ignore_eos was not honoured)")
        if paths is not None and not paths.hand_offs:
            gaps.append("The hand-off: no reply's KV came from a prefill worker")
        return gaps
