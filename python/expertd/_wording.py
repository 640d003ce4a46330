"""Puts the library's messages, which name the fields of expertd.h, into this module's terms."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

import torch

from expertd.errors import ArgumentError, Disagreement, Error, OperationError

Reword = Callable[[str], str]

_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND"),
    *("ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"),
    *("ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"),
    "UNAUTHENTICATED",
)
# A tag has one byte for the type of the rows and one for that of the scales: an index in here.
_TYPES = (
    *("none", "another type", "float32", "int32", "uint32", "uint8", "int8", "float8_e4m3fn"),
    *("float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
)
_TAGS = re.compile(r"ranks disagree: tag is (\d+)( on rank \d+, and )(\d+)")
_NAMES = {
    "x_weights": "`row_weights`",
    "weights": "`weights`",
    "sum": "`order`",
    "format": "the format that `x`, `scales` and `cast` give",
    "scale_words": "the width of `scales`, in 4-byte words,",
}
_FIELD = re.compile(rf"(?<=ranks disagree: )({'|'.join(_NAMES)})(?= is )")
_COUNTS_ALONE = re.compile(r"operation is (count|dispatch) on rank \d+, and (count|dispatch) on")


def error_of(
    reword: Reword | None,
    number: int,
    message: str,
    operation: str,
    lane: int,
    sequence: int,
    rank: int,
    disagreement: tuple[str, tuple[int, int], tuple[int, int]],
) -> Error:
    """The exception that the binding raises for an expertd_error."""
    message, code = (reword or _in_python_terms)(_name_types(message)), _CODES[number]
    if operation:
        differs = Disagreement(*disagreement) if disagreement[0] else None
        return OperationError(message, code, operation, lane, sequence, rank, differs)
    return ArgumentError(message) if code == "INVALID_ARGUMENT" else Error(message, code)


@functools.cache
def tag_of(*dtypes: torch.dtype | None) -> int:
    """The `tag` of a dispatch whose opaque rows, and any scales, have these types."""
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes if dtype]
    return int.from_bytes([_TYPES.index(name) if name in _TYPES else 1 for name in names], "little")


def _name_types(message: str) -> str:
    """Spells out the tags on which ranks disagree."""

    def types(tag: str) -> str:
        indices = divmod(int(tag), 256)[::-1]
        return " with ".join(_TYPES[i if i < len(_TYPES) else 1] for i in indices if i) or "none"

    field = "ranks disagree: the type of the rows and scales"
    return _TAGS.sub(lambda m: f"{field} is {types(m[1])}{m[2]}{types(m[3])}", message)


def _in_python_terms(message: str) -> str:
    if _COUNTS_ALONE.search(message):
        return (
            f"{message}. A dispatch counts first unless it has `capacity` or `out`, so all ranks "
            "must give one of those, or none; or else a rank's call has raised after its count"
        )
    return _FIELD.sub(lambda found: _NAMES[found[1]], message)
