"""The servers that `expertctl run --survive` starts, one for each rank."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
GRACE_SECONDS = 20.0
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class Signalled(BaseException):
    """This process has been told to end, and has passed that on to the servers."""


def end_with_parent() -> None:
    """For a child to call, so that it stops even if this process is killed."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _shell_status(code: int) -> int:
    return code if code >= 0 else 128 - code


class Processes:
    """Each server leads a session of its own, so that its workers can be ended with it."""

    def __init__(self, commands: Sequence[Sequence[str]]) -> None:
        self._commands = commands
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._ending = False

    def __enter__(self) -> Processes:
        for rank, command in enumerate(self._commands):
            self._running[rank] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=end_with_parent,  # noqa: PLW1509
            )
        return self

    def pass_signals_on(self) -> None:
        """From now on the first signal that asks for the end also raises Signalled."""
        for number in ENDING_SIGNALS:
            # Under nohup it is ignored, and stays so.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._pass_on)

    def __exit__(self, *_: object) -> None:
        self._ending = True
        self._pass_on(signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        for rank, process in list(self._running.items()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            self.kill(rank)

    def first_exit(self) -> int | None:
        codes = (process.poll() for process in self._running.values())
        return next((_shell_status(code) for code in codes if code is not None), None)

    def wait(self) -> dict[int, int]:
        """The exit status of each rank's server, of those that were not lost."""
        return {rank: _shell_status(process.wait()) for rank, process in self._running.items()}

    def kill(self, rank: int) -> None:
        # Signalled can be raised between any two lines, so the server is forgotten only once dead.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._running[rank].pid, signal.SIGKILL)
        process = self._running.pop(rank)
        # A process that holds a GPU can take seconds to end, which the survivors must not wait for.
        threading.Thread(target=process.wait, daemon=True).start()

    def _pass_on(self, number: int, _: object = None) -> None:
        for process in self._running.values():
            process.send_signal(number)
        if not self._ending:
            self._ending = True
            raise Signalled
