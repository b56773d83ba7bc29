"""Turns orders' grammars into guides, away from the event loop and the steps."""

import asyncio
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import NamedTuple

from llguidance import LLMatcher

from protocol.logs import log
from protocol.model import ModelLimits, ModelSource, load_tokenizer
from protocol.worker_pb2 import Ending, Grammar
from worker.engines.builtin.grammar.guide import Guide, SpecialTokens
from worker.engines.builtin.grammar.sandbox import GrammarVocabulary, SandboxProcess, start_matcher
from worker.engines.paged.runner import GrammarError, TokenHistory

MAX_GRAMMAR_BYTES = 2**20
# Several, so that a costly grammar does not hold up the next.
_COMPILERS = 4
_QUEUE_LIMIT_S = 30
# A service uses a few schemas again and again.
_CACHED_GRAMMARS = 64
# Copies of a matcher share its lexer, under a lock, so their masks are computed one at a time. Each
# order therefore compiles a matcher of its own, unless that takes more processor time than this.
_MOST_RECOMPILE_S = 0.025


class _Compiled(NamedTuple):
    translation: str
    matcher: LLMatcher
    compile_s: float


def read_vocabulary(model: ModelSource) -> GrammarVocabulary:
    limits, tokenizer = ModelLimits.read(model.folder()), load_tokenizer(model.tokenizer_folder())
    # Either may have tokens that the other lacks.
    size = max(limits.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    return GrammarVocabulary(tokenizer.to_str(), size, next(iter(limits.eos_token_ids), None))


class GrammarCompiler:
    def __init__(self, model: ModelSource) -> None:
        """Blocks. Raises SetupError or ValueError if llguidance cannot use the tokeniser."""
        vocabulary = read_vocabulary(model)
        self._tokenizer = vocabulary.load()
        self._special = SpecialTokens(self._tokenizer)
        self._threads = ThreadPoolExecutor(_COMPILERS, thread_name_prefix="grammar")
        # Last in, first out: a second process starts only when two are needed at once.
        self._sandboxes: LifoQueue[SandboxProcess] = LifoQueue()
        for _ in range(_COMPILERS):
            self._sandboxes.put(SandboxProcess(vocabulary))
        self._matchers: OrderedDict[bytes, Future[_Compiled]] = OrderedDict()
        self._closed = False

    async def guide(self, history: TokenHistory) -> Guide:
        """A guide that has followed the reply so far. Raises GrammarError."""
        key = history.order.grammar.SerializeToString()
        if len(key) > MAX_GRAMMAR_BYTES:
            raise GrammarError(f"the grammar is larger than {MAX_GRAMMAR_BYTES} bytes")
        compiling = self._matchers.pop(key, None) or self._threads.submit(
            self._compile, history.order.grammar, time.monotonic() + _QUEUE_LIMIT_S
        )
        self._matchers[key] = compiling
        if len(self._matchers) > _CACHED_GRAMMARS:
            self._matchers.popitem(last=False)
        compiled = asyncio.wrap_future(compiling)
        # Or a failure after this order's end would be logged, and it may quote the grammar.
        compiled.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            # Other orders may be waiting for the same one.
            grammar = await asyncio.shield(compiled)
        except GrammarError:
            self._matchers.pop(key, None)
            raise
        return await asyncio.to_thread(self._catch_up, grammar, history)

    def close(self) -> None:
        """Returns at once. A compilation that is running in the sandbox still finishes."""
        if self._closed:
            return
        self._closed = True
        for compiling in self._matchers.values():
            compiling.cancel()
        self._threads.submit(self._close_sandboxes)
        self._threads.shutdown(wait=False)

    def _compile(self, grammar: Grammar, start_by_s: float) -> _Compiled:
        if time.monotonic() > start_by_s:
            raise GrammarError("too many grammars are waiting to be compiled", Ending.BUSY)
        kind = grammar.WhichOneof("kind") or ""
        sandbox = self._sandboxes.get()
        try:
            verdict = sandbox.judge(kind, kind and str(getattr(grammar, kind)))
        except OSError as error:
            log.error("cannot compile grammars: %s", error)
            raise GrammarError("the worker cannot compile grammars", Ending.FAILED) from None
        finally:
            self._sandboxes.put(sandbox)
        if verdict.refusal:
            raise GrammarError(f"the grammar cannot be used: {verdict.refusal}")
        began_s = time.thread_time()
        matcher = start_matcher(self._tokenizer, verdict.translation)
        return _Compiled(verdict.translation, matcher, time.thread_time() - began_s)

    def _catch_up(self, grammar: _Compiled, history: TokenHistory) -> Guide:
        if grammar.compile_s > _MOST_RECOMPILE_S:
            matcher = grammar.matcher.deep_copy()
        else:
            matcher = start_matcher(self._tokenizer, grammar.translation)
        guide = Guide(matcher, self._tokenizer, self._special, history.order)
        guide.follow(history.tokens)
        if guide.fault:
            raise GrammarError(guide.fault)
        return guide

    def _close_sandboxes(self) -> None:
        for _ in range(_COMPILERS):
            self._sandboxes.get().close()
