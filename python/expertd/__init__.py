"""Dispatch and combine for mixture-of-experts layers, through a node's expertd daemon.

Importing loads no native code and starts nothing. See `Group`.
"""

from expertd._expanded import ExpandedRows
from expertd._library import slot_bytes, staging_bytes
from expertd._routing import PackedHandle
from expertd.errors import ArgumentError, Disagreement, Error, OperationError
from expertd.group import Group
from expertd.results import Combined, ExpertRows, Handle, Tally, TokenRows
from expertd.roster import Roster

__all__ = [
    "ArgumentError",
    "Combined",
    "Disagreement",
    "Error",
    "ExpandedRows",
    "ExpertRows",
    "Group",
    "Handle",
    "OperationError",
    "PackedHandle",
    "Roster",
    "Tally",
    "TokenRows",
    "slot_bytes",
    "staging_bytes",
]
