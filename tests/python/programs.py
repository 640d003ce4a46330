"""Programs that a test runs beside the ranks."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from expertd._library import NATIVE


def run_python(source, folder):
    """Runs `source` in a new interpreter that, like a rank, sees none of the machine's daemons."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    return subprocess.run(
        [sys.executable, "-c", f"import ranks; ranks.isolate({str(folder)!r})\n{source}"],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


@contextlib.contextmanager
def daemon_at(socket):
    command = [NATIVE / "bin" / "expertd", "--socket", socket, "--exit-with-parent"]
    with subprocess.Popen([*command, "--log-level", "warning"]) as daemon:
        try:
            yield
        finally:
            daemon.terminate()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
