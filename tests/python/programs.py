"""Programs that a test runs beside the ranks."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from expertd._library import NATIVE


def _python(source, folder):
    """A new interpreter that, like a rank, sees none of the machine's daemons."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    return {
        "args": [sys.executable, "-c", f"import ranks; ranks.isolate({str(folder)!r})\n{source}"],
        "env": {**os.environ, "PYTHONPATH": path},
    }


def run_python(source, folder):
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run(**_python(source, folder), **options, check=False)


def start_python(source, folder, **options):
    return subprocess.Popen(**_python(source, folder), **options)


@contextlib.contextmanager
def daemon_at(socket, *flags, prefix=()):
    """A `prefix` is a program that runs the daemon, and takes it along when it is killed."""
    command = [*prefix, NATIVE / "bin" / "expertd", "--socket", socket, "--log-level", "warning"]
    flags += () if prefix else ("--exit-with-parent",)
    with subprocess.Popen([*command, *flags]) as daemon:
        try:
            yield
        finally:
            daemon.send_signal(signal.SIGKILL if prefix else signal.SIGTERM)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
