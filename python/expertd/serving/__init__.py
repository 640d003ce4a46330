"""What `expertctl run` and `expertctl recover` do. Nothing here is an interface for programs."""

import sys
from pathlib import Path

# Has the modules that stand in for others. In a checkout they are links.
DROPINS = Path(__file__).parents[1] / "dropins"


class Refusal(Exception):
    """The command line asks for something that cannot be done."""


class Failure(Exception):
    """The servers cannot go on."""


def note(text: str) -> None:
    # One write, since the servers share the descriptor.
    sys.stderr.write(f"expertctl: {text}\n")
    sys.stderr.flush()
