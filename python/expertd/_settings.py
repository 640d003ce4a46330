"""Settings from the environment, for callers that cannot pass them, as those of deep_ep."""

import math
import numbers
import os

from expertd.errors import ArgumentError


def timeout(given: float | None) -> float | None:
    """Seconds to wait for the daemon or a peer. None leaves it to the daemon."""
    name, value = "`timeout`", given
    if given is None:
        name, text = "EXPERTD_TIMEOUT", os.environ.get("EXPERTD_TIMEOUT")
        if not text:
            return None
        try:
            value = float(text)
        except ValueError:
            raise ArgumentError(f"{name} is {text!r}; it must be a number of seconds") from None
    if not isinstance(value, numbers.Real) or not 0 < value < math.inf:
        raise ArgumentError(f"{name} is {value!r}; it must be a positive number of seconds")
    return float(value)


def node_ranks(given: int) -> int:
    """How many ranks a node is to hold. 0 leaves that to a guess."""
    name, value = "`node_ranks`", given
    if not given and (text := os.environ.get("EXPERTD_NODE_RANKS")):
        name, value = "EXPERTD_NODE_RANKS", int(text) if text.isdecimal() else text  # type: ignore[assignment]
    if not isinstance(value, int) or value < 0:
        raise ArgumentError(f"{name} is {value!r}; it must be a number of ranks")
    return value


def watch(given: bool | None, default: bool) -> bool:
    if given is not None:
        return given
    text = os.environ.get("EXPERTD_WATCH") or str(int(default))
    if text not in ("0", "1"):
        raise ArgumentError(f"EXPERTD_WATCH is {text!r}; it must be 0 or 1")
    return text == "1"
