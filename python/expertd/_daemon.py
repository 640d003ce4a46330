"""Finding the node's daemon, or sharing a private one."""

import contextlib
import fcntl
import hashlib
import os
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

from expertd._library import NATIVE
from expertd.errors import Error

DEFAULT_SOCKET = "/run/expertd/expertd.sock"
DEFAULT_WAIT = 100.0


class Daemon:
    """A daemon that listens. A private one lasts until no process has such an object for it."""

    def __init__(self, path: str | None, key: str, timeout: float | None) -> None:
        """Ranks that give the same `key` get the same private daemon."""
        path = path or os.environ.get("EXPERTD_SOCKET")
        if not path and _listens(DEFAULT_SOCKET):
            path = DEFAULT_SOCKET
        self.socket = path or self._share_private(key)
        _await(self.socket, timeout or DEFAULT_WAIT)

    def identity(self) -> tuple[str, int, int]:
        """Equal for all who reach this daemon, under whatever path and in whatever container."""
        status = os.stat(self.socket)
        boot = Path("/proc/sys/kernel/random/boot_id")
        host = boot.read_text() if boot.exists() else socket.gethostname()
        return host, status.st_dev, status.st_ino

    def _share_private(self, key: str) -> str:
        # Not $TMPDIR, which job schedulers make longer than a socket's path may be.
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        folder = f"/tmp/expertd-{os.geteuid()}-{digest}"
        release = weakref.finalize(self, os.close, _hold(folder))
        # The process's end releases the lock too, and only after its groups have left.
        release.atexit = False
        # One level down, because a daemon that starts wants a lock on its socket's folder.
        path = f"{folder}/run/expertd.sock"
        with open(f"{folder}/keeper", "w") as claim:
            try:
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return path
            _start_keeper(folder, path, claim.fileno())
        return path


def _hold(folder: str) -> int:
    """Returns a descriptor with a shared lock on the folder, which it creates if need be."""
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        # A keeper that is ending may remove the folder at any point before the lock is held.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            undo.callback(os.close, fd)
            status = os.fstat(fd)
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                message = f"{folder} is not this user's alone; remove it, or set EXPERTD_SOCKET"
                raise Error(message, "PERMISSION_DENIED")
            fcntl.flock(fd, fcntl.LOCK_SH)
            if os.path.samestat(status, os.stat(folder)):
                undo.pop_all()
                return fd


def _start_keeper(folder: str, path: str, claim: int) -> None:
    """The keeper inherits the locked `claim`, which tells later ranks that it exists."""
    program = NATIVE / "bin" / "expertd"
    keeper = Path(__file__).with_name("_keeper.py")
    environment = dict(os.environ)
    # Each rank may see other GPUs, and names its own by UUID. MIG devices are seen only if listed.
    if "MIG-" not in environment.get("CUDA_VISIBLE_DEVICES", ""):
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    started = subprocess.run(
        [sys.executable, "-I", "-S", keeper, program, folder, path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        cwd="/",
        env=environment,
        pass_fds=[claim],
        start_new_session=True,
        check=False,
    )
    if started.returncode != 0:
        raise Error(f"the private daemon {program} did not start; see standard error", "INTERNAL")


def _listens(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return False
        except BlockingIOError:
            return True
        except OSError as error:
            raise Error(f"cannot connect to the daemon at {path}: {error}", "UNAVAILABLE") from None
    return True


def _await(path: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not _listens(path):
        if time.monotonic() >= deadline:
            raise Error(
                f"no daemon listens at {path} after {seconds:g} s; start expertd there, or unset "
                "EXPERTD_SOCKET to get a private one",
                "UNAVAILABLE",
            )
        time.sleep(0.02)
