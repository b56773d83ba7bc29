"""Compiles each new grammar in a child process first, where it can do no harm.

llguidance's own limits miss some grammars: a long chain of `$ref`s or rules overflows its stack,
which kills the process, and others take minutes, which no thread can be made to give up.

Parent and child exchange lines of JSON. The first holds the vocabulary.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from worker.engines.builtin.grammar.translation import translate

# Processor time, so that a busy machine refuses nothing that an idle one takes.
_COMPILE_CPU_S = 3
_COMPILE_WALL_S = 60
_MEMORY_BYTES = 2 * 2**30
# Half of the least that a worker's threads have, so that what fits here fits there.
_STACK_BYTES = 2**20
_REASON_CHARACTERS = 300


class GrammarVocabulary(NamedTuple):
    tokenizer_json: str
    size: int
    eos_token: int | None

    def load(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer_json, n_vocab=self.size, eos_token=self.eos_token)


class Verdict(NamedTuple):
    """One of the two is empty."""

    translation: str = ""
    refusal: str = ""


class SandboxProcess:
    """Starts on first use, and again after a grammar has killed it. For one thread at a time."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary
        self._child: subprocess.Popen[bytes] | None = None

    def judge(self, kind: str, source: str) -> Verdict:
        """Blocks. Raises OSError if no process can be started."""
        if self._child is None or self._child.poll() is not None:
            self._start()
        if answer := self._ask((kind, source)):
            return Verdict(*json.loads(answer))
        self.close()
        return Verdict(refusal="it is too large or too deeply nested to compile")

    def close(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()
            child.communicate()

    def _start(self) -> None:
        self.close()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A panic may quote the grammar.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if not self._ask(self._vocabulary):
            self.close()
            raise ChildProcessError("the sandbox process that compiles grammars exited at start-up")

    def _ask(self, question: tuple[object, ...]) -> bytes:
        """Empty if the child has died."""
        child = self._child
        assert child is not None
        assert child.stdin is not None
        assert child.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps(question).encode() + b"\n")
            child.stdin.flush()
        return child.stdout.readline()


def start_matcher(tokenizer: LLTokenizer, translation: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, translation, log_level=0)
    # Much of the lexer is built on demand, and some faults show no sooner.
    matcher.compute_bitmask()
    return matcher


def _judge(tokenizer: LLTokenizer, kind: str, source: str) -> Verdict:
    try:
        translation = translate(kind, source)
        error = start_matcher(tokenizer, translation).get_error()
    except (ValueError, TypeError) as malformed:
        error = str(malformed)
    if not error:
        return Verdict(translation)
    if error.startswith("NoExtension"):
        return Verdict(refusal="no text can match it")
    # The rest is the parser's state.
    return Verdict(refusal=error.partition("\n<state>")[0][:_REASON_CHARACTERS].strip())


def _serve() -> None:
    # Nothing handles these timers' signals, so they end the process even in native code.
    signal.setitimer(signal.ITIMER_REAL, _COMPILE_WALL_S)
    tokenizer = GrammarVocabulary(*json.loads(sys.stdin.readline())).load()
    answer = Verdict()
    while True:
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(answer), flush=True)
        if not (question := sys.stdin.readline()):
            return
        signal.setitimer(signal.ITIMER_REAL, _COMPILE_WALL_S)
        signal.setitimer(signal.ITIMER_PROF, _COMPILE_CPU_S)
        answer = _judge(tokenizer, *json.loads(question))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # The limit is lower already, or macOS takes none.
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
