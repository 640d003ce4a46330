"""A program that runs a private daemon for as long as any rank holds a lock on FOLDER.

    _keeper.py DAEMON FOLDER SOCKET [FLAG...]

It exits once the daemon listens, and leaves a detached process behind, so the daemon outlives the
rank that happened to start it. That process starts another supervisor whenever one ends, which
adopts the engines. It imports nothing of the package, which would bring in torch.
"""

import contextlib
import fcntl
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable

FLAGS = ["--log-level=warning", "--exit-with-parent", "--adopt-within=10s"]
# A supervisor that ends at once must not take a core, nor fill standard error for ever.
LEAST_LIFE_SECONDS = 0.2
STARTING_SECONDS = 5.0
MAX_FAILURES = 50


def keep(command: list[str], folder: str, socket: str, ready: int) -> None:
    daemon = subprocess.Popen(command)
    while not os.path.exists(socket + ".fd") and daemon.poll() is None:
        time.sleep(0.005)
    failures = 0 if daemon.returncode is None else MAX_FAILURES
    if not failures:
        os.write(ready, b"1")
    os.close(ready)

    # None once no rank holds the folder, and a supervisor's status when that has ended.
    news: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def report(wait: Callable[[], int | None]) -> None:
        threading.Thread(target=lambda: news.put(wait()), daemon=True).start()

    # The lock stays until this process ends, so a newcomer waits and then starts afresh.
    report(lambda: fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX))
    report(daemon.wait)
    started = time.monotonic()
    while (status := news.get()) is not None:
        failures = failures + 1 if time.monotonic() - started < STARTING_SECONDS else 0
        if failures >= MAX_FAILURES:
            continue
        # The reader of standard error may have gone with the rank that started this process.
        with contextlib.suppress(OSError):
            note = f"expertd: the supervisor at {socket} ended with {status}; starting another\n"
            os.write(2, note.encode())
        time.sleep(max(0.0, started + LEAST_LIFE_SECONDS - time.monotonic()))
        daemon, started = subprocess.Popen(command), time.monotonic()
        report(daemon.wait)
    daemon.terminate()
    daemon.wait()
    shutil.rmtree(folder, ignore_errors=True)


def main() -> int:
    program, folder, socket, *flags = sys.argv[1:]
    reading, writing = os.pipe()
    if os.fork() == 0:
        keep([program, "--socket", socket, *FLAGS, *flags], folder, socket, writing)
        return 0
    os.close(writing)
    return 0 if os.read(reading, 1) else 1


if __name__ == "__main__":
    sys.exit(main())
