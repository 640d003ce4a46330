"""Ends the process on a failure that nobody asks about, as one in a replayed graph."""

import ctypes
import operator
import os
import threading
from collections.abc import Callable
from functools import partial

from expertd._library import LIBRARY, last_error, load
from expertd.errors import Error, OperationError

INTERVAL = 0.5
EXIT_STATUS = 70


class Watcher:
    """Hands a group's failures to whoever asks. One left for a whole interval is fatal."""

    def __init__(self, group: ctypes.c_void_p) -> None:
        self._group = group
        self._check = load().expertd_check
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._askers = 0
        self._unclaimed: Error | None = None

    def start(self) -> None:
        threading.Thread(target=self._watch, name="expertd-watcher", daemon=True).start()

    def stop(self) -> None:
        """The group is not touched after this returns."""
        with self._lock:
            self._stopped.set()

    def check(self) -> None:
        """Raises the earliest failure not yet raised, without waiting."""
        with self._lock:
            error = last_error() if self._check(self._group) else None
            failure, self._unclaimed = self._unclaimed or error, None
        if failure:
            raise failure

    def ask(self, call: Callable[..., int], *arguments: object) -> None:
        """Runs a call that waits, and then raises as `check` does."""
        earlier, error = self._take(call, arguments)
        if failure := earlier or error:
            raise failure

    def ask_afresh(self, call: Callable[..., int], *arguments: object) -> None:
        """Runs expertd_reset, which makes earlier failures moot."""
        if error := self._take(call, arguments)[1]:
            raise error

    def _take(
        self, call: Callable[..., int], arguments: tuple[object, ...]
    ) -> tuple[Error | None, Error | None]:
        with self._lock:
            self._askers += 1
        try:
            error = last_error() if call(self._group, *arguments) else None
        finally:
            with self._lock:
                self._askers -= 1
                earlier, self._unclaimed = self._unclaimed, None
        return earlier, error

    def _watch(self) -> None:
        while not self._stopped.wait(INTERVAL):
            with self._lock:
                if self._stopped.is_set() or self._askers:
                    continue
                if self._unclaimed is not None:
                    _end_process(self._group, self._unclaimed)
                # A lost daemon alone spoils no result, and the next call reports it.
                if self._check(self._group):
                    error = last_error()
                    self._unclaimed = error if isinstance(error, OperationError) else None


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
