"""Finding the node's daemon, or sharing a private one."""

import contextlib
import fcntl
import hashlib
import json
import os
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from expertd import _hosts
from expertd._library import NATIVE
from expertd.errors import Error

DEFAULT_SOCKET = "/run/expertd/expertd.sock"
DEFAULT_WAIT = 100.0
# Not $TMPDIR, which job schedulers make longer than a socket's path may be.
PRIVATE_PARENT = "/tmp"


class Peering(NamedTuple):
    """How a private daemon meets those of other hosts."""

    host: str
    secret: str


def shared_socket(given: str | None) -> str | None:
    """None if this process would use a private daemon.

    Nothing is sent to the socket here. The library judges who listens whenever it connects.
    """
    path = given or os.environ.get("EXPERTD_SOCKET")
    return path or (DEFAULT_SOCKET if _listens(DEFAULT_SOCKET) else None)


def private_identity() -> tuple[object, ...]:
    """Equal for all who would share a private daemon."""
    return *_hosts.file_identity(PRIVATE_PARENT), os.geteuid()


class Daemon:
    """A daemon that listens. A private one lasts until no process has such an object for it."""

    def __init__(
        self, path: str | None, key: str, timeout: float | None, peering: Peering | None = None
    ) -> None:
        """Without `path`, the ranks of a host that give the same `key` get the same private one."""
        self.socket = path or self._share_private(key, peering)
        _await(self.socket, timeout or DEFAULT_WAIT)

    def identity(self) -> tuple[str, int, int]:
        """Equal for all who reach this daemon, under whatever path and in whatever container."""
        return _hosts.file_identity(self.socket)

    def peer_address(self) -> str:
        """Where other nodes' daemons reach this one. Empty if it does not listen for them."""
        command = [str(NATIVE / "bin" / "expertctl"), "status", "--json", f"--socket={self.socket}"]
        asked = subprocess.run(command, capture_output=True, text=True, check=False)
        if asked.returncode != 0:
            message = f"the daemon at {self.socket} gives no status: {asked.stderr.strip()}"
            # Either it refuses this user, or expertctl refuses it as a worker would.
            raise Error(message, "PERMISSION_DENIED" if asked.returncode == 1 else "UNAVAILABLE")
        return str(json.loads(asked.stdout)["peer_address"])

    def _share_private(self, key: str, peering: Peering | None) -> str:
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        folder = f"{PRIVATE_PARENT}/expertd-{os.geteuid()}-{digest}"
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
            _start_keeper(folder, path, claim.fileno(), _peer_flags(folder, peering))
        return path


def _peer_flags(folder: str, peering: Peering | None) -> list[str]:
    if peering is None:
        return []
    # In a file, since any user can read a command line.
    secret = Path(folder, "secret")
    secret.touch(0o600)
    secret.write_text(peering.secret)
    return [f"--peer-listen={peering.host}:0", f"--peer-secret-file={secret}"]


def _hold(folder: str) -> int:
    """Returns a descriptor with a shared lock on the folder, which it creates if need be."""
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        # A keeper that is ending may remove the folder at any point before the lock is held.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
            try:
                fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            except (NotADirectoryError, PermissionError):
                raise _not_ours(folder) from None
            undo.callback(os.close, fd)
            status = os.fstat(fd)
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise _not_ours(folder)
            fcntl.flock(fd, fcntl.LOCK_SH)
            if os.path.samestat(status, os.stat(folder)):
                undo.pop_all()
                return fd


def _not_ours(folder: str) -> Error:
    return Error(
        f"{folder} is not a folder of this user's alone, so another user could put a daemon there; "
        "remove it, or start expertd and set EXPERTD_SOCKET",
        "PERMISSION_DENIED",
    )


def _start_keeper(folder: str, path: str, claim: int, flags: list[str]) -> None:
    """The keeper inherits the locked `claim`, which tells later ranks that it exists."""
    program = NATIVE / "bin" / "expertd"
    keeper = Path(__file__).with_name("_keeper.py")
    environment = dict(os.environ)
    # Each rank may see other GPUs, and names its own by UUID. MIG devices are seen only if listed.
    if "MIG-" not in environment.get("CUDA_VISIBLE_DEVICES", ""):
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    started = subprocess.run(
        [sys.executable, "-I", "-S", keeper, program, folder, path, *flags],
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
