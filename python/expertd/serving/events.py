"""What the daemon's event stream says of a deployment's ranks."""

from __future__ import annotations

import json
import re
import subprocess
import threading
from typing import Any

from expertd._library import NATIVE
from expertd.serving import note
from expertd.serving.processes import end_with_parent

RECONNECT_SECONDS = 1.0


class Events:
    """Follows `expertctl events`, which judges the daemon as a worker does and needs no grpcio."""

    def __init__(self, socket: str | None, name: str, workers: int) -> None:
        """`name` is the deployment's. Each of vLLM's ranks has `workers` ranks in its groups."""
        self._command = [str(NATIVE / "bin" / "expertctl"), "events", "--json"]
        self._command += [f"--socket={socket}"] if socket else []
        self._groups = re.compile(rf"{re.escape(name)}-[a-z]+-[0-9a-f]{{8}}\b")
        self._workers = workers
        self._lock = threading.Lock()
        self._dead: set[int] = set()
        self._stalled: set[int] = set()
        self._death = threading.Event()
        self._closed = threading.Event()
        self._follower: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Events:
        threading.Thread(target=self._follow, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed.set()
            if self._follower:
                self._follower.kill()

    def wait(self, seconds: float) -> None:
        """Sleeps, until a worker dies at the latest."""
        if self._death.wait(seconds):
            self._death.clear()

    def dead(self) -> set[int]:
        with self._lock:
            return {rank // self._workers for rank in self._dead}

    def stalled(self) -> set[int]:
        with self._lock:
            return {rank // self._workers for rank in self._stalled}

    def _follow(self) -> None:
        complaint = b""
        while True:
            with self._lock:
                if self._closed.is_set():
                    return
                follower = self._follower = subprocess.Popen(
                    self._command,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    preexec_fn=end_with_parent,  # noqa: PLW1509
                )
            for line in follower.stdout or ():
                self._take(json.loads(line))
            _, reason = follower.communicate()
            if self._closed.wait(RECONNECT_SECONDS):
                return
            if reason != complaint:
                text = reason.decode(errors="replace").strip().removeprefix("expertctl: ")
                note(f"no events for now, so only the servers tell of faults: {text}")
            complaint = reason

    def _take(self, event: dict[str, Any]) -> None:
        if not self._groups.match(event["group"]) or "rank" not in event:
            return
        kind, rank = event["kind"].removeprefix("EVENT_KIND_"), event["rank"]
        with self._lock:
            if kind == "RANK_DIED":
                self._dead.add(rank)
                self._death.set()
            elif kind in ("RANK_STOPPED", "RANK_TIMED_OUT") and not event["bystander"]:
                self._stalled.add(rank)
            elif kind in ("RANK_CONTINUED", "RANK_RESETTING", "RANK_READMITTED"):
                self._stalled.discard(rank)
