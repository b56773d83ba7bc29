"""What an endpoint is compared with."""

from typing import Protocol

from cluster.tools.verify.prompt import Prompt
from cluster.tools.verify.scores import Context, Reply, Score


class Reference(Protocol):
    """Each call raises SetupError if it cannot be answered."""

    name: str
    context_tokens: int | None
    can_tokenize: bool
    has_logprobs: bool
    can_score_prompts: bool

    async def tokenize(self, prompt: Prompt) -> list[int]:
        """Raises Refused for a chat that the model's template does not take."""

    async def generate(self, context: Context, max_tokens: int, *, may_end: bool) -> Reply:
        """Its own greedy reply, with scores if it has any."""

    async def score(
        self, context: Context, reply: list[str], *, with_prompt: bool
    ) -> tuple[list[Score], list[Score]]:
        """The prompt's scores from its second token on, and those of another model's reply.

        Each token of the reply is scored after that reply's earlier tokens, whatever the reference
        would have drawn. The scores stop short where that cannot be arranged.
        """
