"""Waits in C that signal handlers can end.

Python runs a handler only in the main thread, between two bytecodes. So that thread hands each call
that may wait to a helper, and itself waits on a lock, which lets handlers run.
"""

import _thread
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")

# A signal that the kernel gives to another thread does not wake the main one.
_SIGNAL_CHECK = 0.1


class _Job(Generic[_Result]):
    def __init__(self, work: Callable[[], _Result]) -> None:
        self._work: Callable[[], _Result] | None = work
        self._claims: list[str] = []
        """The first decides: the helper runs the work, or an interrupted caller withdraws it."""
        self.results: list[_Result] = []
        self.errors: list[BaseException] = []
        self.ended = False
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            if work is not None and self.claim("helper"):
                self.results.append(work())
        except BaseException as error:
            self.errors.append(error)

    def end(self) -> None:
        self.ended = True
        self._running.release()

    def wait(self) -> None:
        while not self.ended:
            self._running.acquire(timeout=_SIGNAL_CHECK)

    def claim(self, who: str) -> bool:
        self._claims.append(who)
        return self._claims[0] == who


_Inbox = queue.SimpleQueue[_Job[Any]]

# A second helper is needed only by a handler that makes a call while the first one waits.
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: _Inbox) -> None:
    while True:
        job = inbox.get()
        job.run()
        _idle.append(inbox)
        job.end()
        del job


def _helper() -> _Inbox | None:
    """None where no helper is needed, or none can run, as when the interpreter exits."""
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return None
    with contextlib.suppress(IndexError):
        return _idle.pop()
    inbox: _Inbox = queue.SimpleQueue()
    try:
        _thread.start_new_thread(_serve, (inbox,))
    except RuntimeError:
        return None
    return inbox


def interruptibly(work: Callable[[], _Result], stop: Callable[[], None], finish: bool) -> _Result:
    """Returns what `work` does, which must take no lock that its caller may hold.

    If a handler raises meanwhile, this calls `stop`, which makes `work` end soon, and raises that
    exception. With `finish` it first waits for that end.
    """
    inbox = _helper()
    if inbox is None:
        return work()
    job = _Job(work)
    try:
        inbox.put(job)
        job.wait()
    except BaseException:
        # Another handler may raise at any call, and must not cut this short.
        while True:
            try:
                withdrawn = job.claim("caller")
                stop()
                if finish and not withdrawn:
                    job.wait()
                break
            except BaseException:
                continue
        job.results.clear()
        raise
    if job.errors:
        raise job.errors.pop()
    return job.results.pop()
