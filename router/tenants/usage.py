"""Counts of tokens, for a request or for a tenant."""

from dataclasses import dataclass


@dataclass(slots=True)
class Usage:
    prompt_tokens: int = 0
    # Of the prompt's, those that no worker had to compute.
    cached_tokens: int = 0
    completion_tokens: int = 0
    # Of the completion's, those of the model's reasoning.
    reasoning_tokens: int = 0
