"""A rank that has joined a running group, until the members admit it."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future

import expertd
from nixl_ep._store import POLL_SECONDS, Step, Store, wait_until

# The members come when their operator says so.
_FOREVER = 365 * 86400.0
_START_SECONDS = 5.0


class Standby:
    """The rank runs alone for as long as it masks a peer. Then a thread takes it into the group.

    It must be a thread: vLLM's new rank makes no call between its warm-up, which must return
    before the members can commit, and its first step with them, which may be a replayed graph.
    """

    def __init__(self, group: expertd.Group, store: Store, round: int, held: set[int]) -> None:
        self._group, self._store, self._round = group, store.detached(), round
        self._lock = threading.Lock()
        self._held = held
        self._asks = self._closed = False
        self._outcome: Future[None] = Future()
        threading.Thread(target=self._run, name="expertd-standby", daemon=True).start()

    @property
    def admitted(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is None

    @property
    def runs_alone(self) -> bool:
        return bool(self._held)

    def hold(self, peer: int) -> None:
        with self._lock:
            if self._asks:
                raise expertd.Error(
                    f"rank {self._group.rank} has unmasked all its peers and waits for them to "
                    f"admit it, so it cannot mask rank {peer} now"
                )
            self._held.add(peer)

    def lift(self, *peers: int) -> None:
        """With the last mask, the rank asks to come in."""
        before = self._group.waiting()
        with self._lock:
            was_alone = bool(self._held)
            self._held.difference_update(peers)
            asks_now = was_alone and not self._held
            self._asks |= asks_now
        if asks_now:
            # A reset first waits for the device, where the caller may next queue a collective
            # that waits for the members. So it gets past that point first.
            wait_until(
                lambda: self._outcome.done() or self._group.waiting() > before, _START_SECONDS
            )

    def await_admission(self, seconds: float) -> None:
        with self._lock:
            self._asks = True
        if not wait_until(self._outcome.done, seconds):
            raise expertd.Error(
                f"the other ranks have not unmasked rank {self._group.rank} in {seconds:g} s",
                "DEADLINE_EXCEEDED",
            )
        self._outcome.result()

    def close(self) -> None:
        """Closing the group then ends the thread's wait."""
        self._closed = True

    def _is_due(self) -> bool:
        called = self._store.is_called(self._round)
        with self._lock:
            self._asks |= called and not self._held
            return self._asks

    def _run(self) -> None:
        try:
            while not self._is_due():
                if self._closed:
                    return
                time.sleep(4 * POLL_SECONDS)
            self._group.reset(_FOREVER)
            self._store.report(self._round, Step.ADMITTED)
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)
