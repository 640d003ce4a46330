"""Dispatch and combine for mixture-of-experts layers, through a node's expertd daemon.

Importing loads no native code and starts nothing. See `Group`.
"""

from expertd._settings import timeout as resolve_timeout
from expertd.devices import Event, StreamOrder, Turn, on_stream, resolve_device, turn
from expertd.errors import ArgumentError, Disagreement, Error, OperationError
from expertd.group import Group, Shortcut
from expertd.handle import Handle, PackedHandle
from expertd.results import Combined, Counts, ExpandedRows, ExpertRows, Tally, TokenRows
from expertd.roster import Invitation, Roster
from expertd.signals import Signals
from expertd.sizes import slot_bytes, staging_bytes, window_bytes

__all__ = [
    "ArgumentError",
    "Combined",
    "Counts",
    "Disagreement",
    "Error",
    "Event",
    "ExpandedRows",
    "ExpertRows",
    "Group",
    "Handle",
    "Invitation",
    "OperationError",
    "PackedHandle",
    "Roster",
    "Shortcut",
    "Signals",
    "StreamOrder",
    "Tally",
    "TokenRows",
    "Turn",
    "on_stream",
    "resolve_device",
    "resolve_timeout",
    "slot_bytes",
    "staging_bytes",
    "turn",
    "window_bytes",
]
