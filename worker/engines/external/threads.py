"""Runs the library's blocking calls off the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThread:
    """Makes calls one at a time. Unlike an executor, it lets the process exit if one hangs."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._calls = queue.SimpleQueue()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: Future[T] = Future()
        self._calls.put((function, future))
        return asyncio.wrap_future(future)

    def stop(self, last_call: Callable[[], Any] | None = None) -> None:
        """The thread ends after the calls that it already has. Any thread may call this."""
        if last_call is not None:
            self._calls.put((last_call, Future()))
        self._calls.put(None)

    def _run(self) -> None:
        while call := self._calls.get():
            function, future = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                except BaseException as error:  # a Rust library's panic, or a call of sys.exit
                    failure = RuntimeError(repr(error))
                    failure.__cause__ = error
                    future.set_exception(failure)
