"""Settings from the environment, for callers that cannot pass them, as those of deep_ep."""

import math
import numbers
import os
import re
import sys
from pathlib import Path

from expertd.errors import ArgumentError

# A group's name has at most 128 bytes, and the rest of it needs room.
_MAX_NAME_BYTES = 64


def timeout(given: float | None) -> float | None:
    """Seconds to wait for the daemon or a peer. None leaves it to the daemon."""
    if given is None:
        return _seconds_in("EXPERTD_TIMEOUT")
    return _seconds("`timeout`", given)


def regroup(given: float | None) -> float:
    """Seconds to wait for a survivor after a loss. 0 leaves it at the timeout."""
    if given is None:
        return 0.0
    return _seconds_in("EXPERTD_REGROUP") or _seconds("`regroup`", given)


def _seconds_in(variable: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    try:
        value = float(text)
    except ValueError:
        raise ArgumentError(f"{variable} is {text!r}; it must be a number of seconds") from None
    return _seconds(variable, value)


def _seconds(name: str, value: float) -> float:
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


def group_name() -> str:
    """How the names of groups begin that the caller has not named: by default, as the program."""
    if not (name := os.environ.get("EXPERTD_GROUP_NAME")):
        return re.sub(r"[^A-Za-z0-9_.]+", "-", _program())[:_MAX_NAME_BYTES].strip("-") or "python"
    if not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
        raise ArgumentError(
            f"EXPERTD_GROUP_NAME is {name!r}; it must be printable, and have at most "
            f"{_MAX_NAME_BYTES} bytes"
        )
    return name


def _program() -> str:
    """The package of `python -m`, or the script. Workers of multiprocessing keep their parent's."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    if spec is not None and spec.name != "__main__":
        return str(spec.name).partition(".")[0]
    script = Path(sys.argv[0] if sys.argv and not sys.argv[0].startswith("-") else "")
    return script.parent.name if script.stem == "__main__" else script.stem
