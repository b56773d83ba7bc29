"""Divides the prompts into those to calibrate on and those to measure on."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from cluster.tools.verify.prompt import Prompt
from protocol.errors import SetupError

MIN_PROMPTS = 8
# One prompt in four is held out. More than 128 would add time, and little certainty.
_HELD_OUT_SHARE = 4
_MAX_HELD_OUT = 128


@dataclass(frozen=True)
class HeldOut:
    token_ids: list[int]
    # The first token to score. A start that it shares with another prompt, such as a system
    # prompt, has been calibrated on or scored already.
    start: int


@dataclass(frozen=True)
class Samples:
    calibration: list[list[int]]
    held_out: list[HeldOut]
    cut_prompts: int


def check_count(prompts: Sequence[Prompt]) -> None:
    if len(prompts) < MIN_PROMPTS:
        raise _too_few(f"it has {len(prompts)}")


def split_prompts(
    prompts: Sequence[Prompt],
    tokenize: Callable[[Prompt], list[int]],
    max_prompt_tokens: int,
    max_calibration_prompts: int,
) -> Samples:
    """The same prompts always give the same samples."""
    shuffled = random.Random(0).sample(prompts, len(prompts))
    is_cut: dict[tuple[int, ...], bool] = {}
    for prompt in shuffled:
        if len(ids := tokenize(prompt)) > 0:
            is_cut[tuple(ids[:max_prompt_tokens])] = len(ids) > max_prompt_tokens
        if len(is_cut) == max_calibration_prompts + _MAX_HELD_OUT:
            break
    if len(is_cut) < MIN_PROMPTS:
        raise _too_few(f"only {len(is_cut)} differ in their first {max_prompt_tokens:,} tokens")
    count = min(len(is_cut) // _HELD_OUT_SHARE, _MAX_HELD_OUT)
    used = [list(ids) for ids in is_cut][: count + max_calibration_prompts]
    held_out = []
    for at, ids in enumerate(used[:count]):
        others = [*used[:at], *used[count:]]
        start = max(1, *(len(commonprefix([ids, other])) for other in others))  # noqa: RUF071
        if start < len(ids):
            held_out.append(HeldOut(ids, start))
    if not held_out:
        raise SetupError("--prompts: the prompts are too short to measure accuracy on")
    return Samples(used[count:], held_out, sum(is_cut[tuple(ids)] for ids in used))


def _too_few(found: str) -> SetupError:
    return SetupError(
        f"--prompts needs at least {MIN_PROMPTS} different prompts, some to calibrate on and "
        f"some to measure on, but {found}"
    )
