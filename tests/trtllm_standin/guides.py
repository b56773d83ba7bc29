"""Guided decoding. The `llguidance` backend is the real one; `xgrammar` has one sentence."""

import json
import random
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tests.trtllm_standin import model, params


class Guides:
    def __init__(self, backend: str | None, folder: Path, config: dict) -> None:
        self._backend = backend
        if backend == "llguidance":
            self._tokenizer = LLTokenizer(
                (folder / "tokenizer.json").read_text(),
                n_vocab=config["vocab_size"],
                eos_token=config["eos_token_id"],
            )

    def scores(self, sampling: params.SamplingParams12, reply: list[int]) -> dict | None:
        """Of the tokens that may follow the reply. Raises ValueError for a bad grammar."""
        guide = sampling.guided_decoding
        if guide is None or self._backend is None:
            return None
        if self._backend == "xgrammar":
            if guide.grammar or not isinstance(json.loads(guide.json or "{}"), dict):
                raise ValueError("it is neither EBNF nor a schema")
            return {model.guided_token(sampling, len(reply)): 0.0}
        matcher = LLMatcher(self._tokenizer, _translate(guide), log_level=0)
        if not matcher.consume_tokens(reply):
            raise ValueError(matcher.get_error())
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        rng, bias = random.Random(str(reply)), sampling.embedding_bias
        return {
            token: rng.random() + (0 if bias is None else float(bias[token]))
            for token in np.flatnonzero(mask).tolist()
        }


def _translate(guide: params.GuidedDecodingParams) -> str:
    if guide.grammar:
        return LLMatcher.grammar_from_lark(guide.grammar)
    if guide.regex:
        return LLMatcher.grammar_from_regex(guide.regex)
    return LLMatcher.grammar_from_json_schema(guide.json or '{"type": "object"}')
