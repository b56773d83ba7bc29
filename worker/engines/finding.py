"""One result of `baton doctor`. Engines report their own, so it is defined beside them."""

from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Finding:
    # "pass" and "skip" are for the checks of a smoke test.
    level: Literal["ok", "warn", "fail", "pass", "skip"]
    topic: str
    detail: str
    # Empty only if all is well, or the detail says what to do.
    remedy: str = ""

    @classmethod
    def of_error(cls, topic: str, error: Exception) -> Self:
        """For a SetupError, whose one line has its own remedy."""
        return cls("fail", topic, " ".join(str(error).split()))

    def __str__(self) -> str:
        line = f"{self.level:<5}{self.topic}: {self.detail}"
        return f"{line}\n     remedy: {self.remedy}" if self.remedy else line
