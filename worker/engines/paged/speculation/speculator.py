"""Runs a step with drafts in it.

Each draft is one more chunk, which draws the token after it exactly as a later step would: draws
are keyed on seed and position. A draft holds if it is the token drawn before it, so the output is
the same with any drafts or none.
"""

from itertools import islice, takewhile
from typing import Self
from weakref import WeakSet

from protocol.block_keys import blocks_for
from worker.engines.paged.block_pool import BlockPool
from worker.engines.paged.runner import Chunk, Drawn, Runner, RunnerInfo, StepWork
from worker.engines.paged.scheduler import StepPlan
from worker.engines.paged.sequence import TokenSequence
from worker.engines.paged.speculation.draft_model import ModelDrafter
from worker.engines.paged.speculation.drafter import Drafter
from worker.engines.paged.speculation.ngram import NgramDrafter
from worker.engines.paged.speculation.policy import DraftPolicy
from worker.engines.paged.step_timer import StepTimer
from worker.settings import EngineSpec


class Speculator:
    def __init__(
        self,
        spec: EngineSpec,
        drafter: Drafter,
        policy: DraftPolicy,
        pool: BlockPool,
        runner: Runner,
        timer: StepTimer,
    ) -> None:
        self.policy = policy
        self.drafted_tokens = self.accepted_tokens = 0
        self._spec = spec
        self._drafter = drafter
        self._pool = pool
        self._runner = runner
        self._timer = timer
        self._started: WeakSet[TokenSequence] = WeakSet()

    @classmethod
    def of(
        cls, spec: EngineSpec, pool: BlockPool, runner: Runner, model: RunnerInfo, timer: StepTimer
    ) -> Self | None:
        if (settings := spec.pool.speculation) is None:
            return None
        drafter: Drafter = NgramDrafter(settings.ngram_tokens)
        if model.draft is not None:
            drafter = ModelDrafter(model.draft, model.vocab_size, spec.batching.step_tokens)
        return cls(spec, drafter, DraftPolicy(settings.draft_tokens), pool, runner, timer)

    def has_drafts(self, plan: StepPlan, work: StepWork) -> bool:
        return self._depth(work) > 0 and any(
            self._takes_drafts(each) and self._drafter.may_guess(each) for each in plan.sequences
        )

    async def run(self, plan: StepPlan, work: StepWork) -> Drawn:
        """For a plan that `has_drafts`. The result is as if for the plan's own chunks."""
        depth = self._depth(work)
        depths = {each: self._make_room(each, depth, work.streams) for each in plan.sequences}
        # A draft model may have a step's worth of context to compute.
        self._timer.begin(work._replace(prefill_tokens=self._spec.batching.step_tokens))
        proposal = await self._drafter.propose({each: n for each, n in depths.items() if n})
        drafts = [proposal.drafts.get(each, []) for each in plan.sequences]
        chunks: list[Chunk] = []
        places = {}
        for place, (sequence, chunk) in enumerate(zip(plan.sequences, plan.chunks, strict=True)):
            places[len(chunks)] = place
            chunks.append(chunk)
            for position, token in enumerate(drafts[place], chunk.start + 1):
                chunks.append(sequence.last_chunk([token], position))
        verified = await self._runner.run(chunks)

        drawn = _in_places(verified, places)
        tokens, outcomes = iter(verified.tokens), []
        for place, (chunk, draft) in enumerate(zip(plan.chunks, drafts, strict=True)):
            draws = list(islice(tokens, len(draft) + (chunk.sampling is not None)))
            drawn.tokens += draws[:1]
            if draft:
                held = len(list(takewhile(bool, map(int.__eq__, draft, draws))))
                drawn.further_tokens[place] = draws[1 : 1 + held]
                outcomes.append((len(draft), held))
        accepted_tokens = sum(held for _, held in outcomes)
        self.drafted_tokens += sum(map(len, drafts))
        self.accepted_tokens += accepted_tokens
        seconds = self._timer.end(work, steps=1 + accepted_tokens / work.streams)
        self.policy.record_drafts(work.streams, outcomes, seconds, proposal.is_typical)
        return drawn

    def _depth(self, work: StepWork) -> int:
        """A step with prompts has no compute to spare, and none may draw more than a full batch."""
        if work.prefill_tokens:
            return 0
        spare_draws = self._spec.batching.max_sequences // work.streams - 1
        return min(spare_draws, self.policy.depth(work.streams))

    def _takes_drafts(self, sequence: TokenSequence) -> bool:
        # Penalties and grammars follow the tokens that are certain, one a step.
        if sequence.history or sequence.later_tokens <= 0 or sequence.unplanned_tokens:
            return False
        return self.policy.takes_new_streams or sequence in self._started

    def _make_room(self, sequence: TokenSequence, depth: int, streams: int) -> int:
        """How many drafts it has slots for. They get only blocks that no stream may need."""
        if not self._takes_drafts(sequence):
            return 0
        self._started.add(sequence)
        block_tokens, length = self._spec.block_tokens, len(sequence.tokens)
        depth = min(depth, sequence.later_tokens)
        lacking = blocks_for(length + depth, block_tokens) - len(sequence.blocks)
        if 0 < lacking <= self._pool.free_blocks - streams:
            sequence.blocks += self._pool.allocate(lacking)
        return min(depth, len(sequence.blocks) * block_tokens - length)


def _in_places(drawn: Drawn, places: dict[int, int]) -> Drawn:
    """All but the tokens, keyed by the places that their chunks had in the plan."""
    return Drawn(
        [],
        {places[at]: each for at, each in drawn.logprobs.items()},
        {places[at]: each for at, each in drawn.prompt_logprobs.items()},
        {places[at]: each for at, each in drawn.faults.items()},
    )
