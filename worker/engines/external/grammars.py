"""Checks and translates orders' grammars for a library whose guided decoding is llguidance.

A library compiles a grammar on the worker's event loop or between two steps, where a bad one can
stall or crash the worker. With the `builtin` engine's sandbox and spacing, the engines accept the
same replies.
"""

import json
from functools import lru_cache, partial

from protocol.errors import SetupError
from protocol.logs import log
from protocol.model import ModelSource
from protocol.worker_pb2 import Ending, Grammar
from worker.engines.builtin.grammar.compiler import MAX_GRAMMAR_BYTES, read_vocabulary
from worker.engines.builtin.grammar.sandbox import GrammarVocabulary, SandboxProcess
from worker.engines.external.errors import one_line
from worker.engines.external.order_run import OrderError
from worker.engines.external.threads import DaemonThread

_CACHED_GRAMMARS = 64


class GrammarChecker:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self.vocab_size = vocabulary.size
        self._sandbox = SandboxProcess(vocabulary)
        self._judge = lru_cache(_CACHED_GRAMMARS)(self._sandbox.judge)
        self._thread = DaemonThread("grammar")

    @classmethod
    def open(cls, model: ModelSource) -> "GrammarChecker | None":
        """Blocks. None if llguidance cannot use the model's tokeniser."""
        try:
            (vocabulary := read_vocabulary(model)).load()
        except (SetupError, ValueError) as error:
            log.warning("llguidance cannot guide replies with this tokeniser: %s", one_line(error))
            return None
        return cls(vocabulary)

    async def translate(self, grammar: Grammar) -> str:
        """In llguidance's Lark dialect. Raises OrderError."""
        if grammar.ByteSize() > MAX_GRAMMAR_BYTES:
            raise OrderError(
                Ending.REJECTED, f"the grammar is larger than {MAX_GRAMMAR_BYTES} bytes"
            )
        kind = grammar.WhichOneof("kind") or ""
        source = kind and str(getattr(grammar, kind))
        try:
            verdict = await self._thread.call(partial(self._judge, kind, source))
        except OSError as error:
            log.error("cannot compile grammars: %s", error)
            raise OrderError(Ending.FAILED, "the worker cannot compile grammars") from None
        if verdict.refusal:
            raise OrderError(Ending.REJECTED, f"the grammar cannot be used: {verdict.refusal}")
        return _as_lark(kind, verdict.translation)

    def close(self) -> None:
        self._thread.stop(last_call=self._sandbox.close)


def _as_lark(kind: str, translation: str) -> str:
    """The libraries take no other form as it is. vLLM knows Lark by its header or `start` rule."""
    if kind == "lark":
        return translation
    (grammar,) = json.loads(translation)["grammars"]
    return str(grammar["lark_grammar"] or f"start: %json {json.dumps(grammar['json_schema'])}")
