"""Points in a stream that other streams can wait for."""

from __future__ import annotations

from collections.abc import Callable

from expertd import Error, Event

EventHandle = Event


class EventOverlap:
    """The end of a call with `async_finish`; `event` is None without it.

    As a context manager it waits on exit. `extra_tensors` are kept alive with it.
    """

    event: EventHandle | None = None
    extra_tensors: tuple[object, ...] | None = None
    hook_after_wait: Callable[[], object] | None = None
    _release_on_exit = False

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: tuple[object, ...] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise Error("there is no event to wait for; the call needs `async_finish=True`")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """The next wait calls it, once."""
        if self.hook_after_wait is not None:
            raise Error("this event has a hook already")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        """Sets `release_handle` for the wait that ends the next `with` block."""
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *_: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)
