"""Ends the process on a failure that nobody asks about, as one in a replayed graph."""

import contextlib
import ctypes
import operator
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

from expertd._library import LANES, LIBRARY, error_of, last_error, load
from expertd._wording import Reword, in_python_terms
from expertd.errors import Error, OperationError

INTERVAL = 0.5
EXIT_STATUS = 70

Wait = Callable[[Callable[[], Error | None]], Error | None]
"""Runs a call that may wait, perhaps in another thread."""


class Watcher:
    """Hands a group's failures to whoever asks. One left for a whole interval is fatal."""

    def __init__(self, group: ctypes.c_void_p) -> None:
        self._group = group
        self._library = load()
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._askers = 0
        self._unclaimed: dict[int, Error] = {}
        """By lane, the earliest first."""
        self.reword: Reword = in_python_terms

    def start(self) -> None:
        threading.Thread(target=self._watch, name="expertd-watcher", daemon=True).start()

    def stop(self) -> None:
        """The group is not touched after this returns."""
        with self._lock:
            self._stopped.set()

    def check(self, lane: int | None = None) -> None:
        """Raises the earliest failure not yet raised, of `lane` or of any, without waiting."""
        with self._lock:
            if lane is None:
                code = self._library.expertd_check(self._group)
            else:
                code = self._library.expertd_check_lane(self._group, lane)
            if not code and not self._unclaimed:
                return
            failure = self._claim(lane, error_of(code, self.reword))
        try:
            if failure:
                raise failure
        finally:
            del failure  # In a cycle with this frame, it would keep all callers' objects alive.

    def quiet(self, stream: int, lane: int | None, wait: Wait) -> None:
        """Waits for a cudaStream_t, and then raises as `check` does."""
        library, raw = self._library, ctypes.c_void_p(stream)
        if lane is None:
            call = partial(library.expertd_quiet, self._group, raw)
        else:
            call = partial(library.expertd_quiet_lane, self._group, lane, raw)
        with self._asking():
            failure = self._claim(lane, wait(lambda: error_of(call(), self.reword)))
        try:
            if failure:
                raise failure
        finally:
            del failure

    def reset(self, wait_ms: int, wait: Wait) -> None:
        """Runs expertd_reset, which makes earlier failures moot."""
        call = partial(self._library.expertd_reset, self._group, ctypes.c_int64(wait_ms))
        with self._asking():
            self._claim(None, None)
            failure = wait(lambda: error_of(call(), self.reword))
        try:
            if failure:
                raise failure
        finally:
            del failure

    def _claim(self, lane: int | None, latest: Error | None) -> Error | None:
        """Forgets what the watcher has found, and returns that or else `latest`."""
        with self._lock:
            lanes = [each for each in self._unclaimed if lane in (None, each)]
            earlier = [self._unclaimed.pop(each) for each in lanes]
        return earlier[0] if earlier else latest

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """The watcher stands by while a call waits that will report a failure itself."""
        with self._lock:
            self._askers += 1
        try:
            yield
        finally:
            with self._lock:
                self._askers -= 1

    def _watch(self) -> None:
        while not self._stopped.wait(INTERVAL):
            with self._lock:
                if self._stopped.is_set() or self._askers:
                    continue
                for error in self._unclaimed.values():
                    _end_process(self._group, error)
                for lane in range(LANES):
                    if self._library.expertd_check_lane(self._group, lane):
                        error = last_error(self.reword)
                        # A lost daemon alone spoils no result, and the next call reports it.
                        if isinstance(error, OperationError):
                            self._unclaimed[lane] = error


def _end_process(group: ctypes.c_void_p, error: Error) -> None:
    """Exits with no kernel running: under MPS, one would fault every other client of the GPU."""
    text = f"expertd: {error}\nexpertd: ending the process; EXPERTD_WATCH=0 prevents this\n"
    # PyDLL calls keep the interpreter lock, and so does a loop in C, so from here on no other
    # thread can start a launch. The pause lets one under way finish; leaving then cancels the
    # group's waits and waits for the device.
    steps = (
        partial(ctypes.PyDLL(None).usleep, 100_000),
        partial(ctypes.PyDLL(str(LIBRARY)).expertd_leave, group),
        partial(os._exit, EXIT_STATUS),
    )
    try:
        os.write(2, text.encode())
    finally:
        list(map(operator.methodcaller("__call__"), steps))
