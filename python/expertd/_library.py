"""libexpertd by ctypes: its structs, its errors and the calls that need no group.

The formats mirror expertd.h. A struct goes to C as the bytes that `struct` packs, which is several
times faster than filling a ctypes.Structure and leaves nothing for threads to share.
"""

import ctypes
import functools
import struct
from pathlib import Path
from typing import NamedTuple

from expertd._wording import Reword, name_types
from expertd.errors import ArgumentError, Disagreement, Error, OperationError

NATIVE = Path(__file__).parent / "_native"
LIBRARY = NATIVE / "lib" / "libexpertd.so"

LANES = 2
HANDLE_HEADER_BYTES = 48
MOST_EXPERTS = 4096
MOST_ALIGNMENT = 4096
LEAST_HIDDEN = 8
SCALE_BLOCK = 128
FP4_WORD_VALUES = 64
TILE_ROWS = 128
TOKEN_LAYOUT, EXPERT_LAYOUT, EXPANDED_LAYOUT = range(3)
BF16, FP8, CAST_FP8, CAST_FP8_POW2, BYTES, CAST_NVFP4 = range(6)
BY_ROW, BY_COLUMN, UE8M0, TILED = range(4)
BOTH, SEND, RECEIVE, START = range(4)

JOIN = struct.Struct("=3Q 6i 2Q 2q 2Q 2i 3Q q Q")
INFO = struct.Struct("=Q 4i 6Q 4i 2Q")
TALLY = struct.Struct("=2Q 4i 5Q")
SHAPE = struct.Struct("=7i")
# The arguments of a dispatch or a combine are a head, a launch and a body.
HEAD = struct.Struct("=Q 7i 4x")
LAUNCH = struct.Struct("=Q 3i 4x")
# From `x` to `weights`: what a count and both halves of its dispatch share.
INPUTS = struct.Struct("=Q q Q 2q Q 2i Q")
DISPATCH = struct.Struct(f"=2i {INPUTS.size}s 3Q i 4x 7Q 5i 4x")
# The same body for a count or a send half, which have no outputs but a handle and two counts.
# It ends in `tag` and `after_count`.
BARE_DISPATCH = struct.Struct(f"=i 4x {INPUTS.size}s Q 48x 2Q 24x i 4x i 4x")
# From `biases` to `out_weights`, which most combines lack.
EXTRAS = struct.Struct("=4Q")
COMBINE = struct.Struct(f"=2i 3Q {EXTRAS.size}s 2Q i 4x Q 2i")
DISPATCH_BYTES = HEAD.size + LAUNCH.size + DISPATCH.size
COMBINE_BYTES = HEAD.size + LAUNCH.size + COMBINE.size

_CODES = (
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
)


class Shape(NamedTuple):
    layout: int
    format: int
    hidden: int
    experts: int
    topk: int
    max_tokens: int = 0
    scale_words: int = 0


class _LastError(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_int32),
        ("message", ctypes.c_char_p),
        ("operation", ctypes.c_char_p),
        ("lane", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sequence", ctypes.c_int64),
        ("field", ctypes.c_char_p),
        ("ranks", ctypes.c_int32 * 2),
        ("values", ctypes.c_int64 * 2),
    )


@functools.cache
def load() -> ctypes.CDLL:
    """No function has argtypes: callers wrap each pointer and 64-bit number in its ctypes type."""
    try:
        # Local, so that the library's gRPC and Protobuf never meet those of grpcio or torch.
        library = ctypes.CDLL(str(LIBRARY), ctypes.RTLD_LOCAL)
    except OSError as error:
        raise Error(f"cannot load {error}; install the package with pip") from None
    library.expertd_last_error.restype = ctypes.POINTER(_LastError)
    return library


def last_error(reword: Reword = str) -> Error:
    """The calling thread's last failure."""
    last = load().expertd_last_error().contents
    message, code = reword(name_types(last.message.decode(errors="replace"))), _CODES[last.code]
    if last.operation:
        operation, field = last.operation.decode(), last.field.decode()
        differs = Disagreement(field, tuple(last.ranks), tuple(last.values)) if field else None
        return OperationError(
            message, code, operation, last.lane, last.sequence, last.rank, differs
        )
    return ArgumentError(message) if code == "INVALID_ARGUMENT" else Error(message, code)


def succeed(code: int) -> None:
    if code:
        raise last_error()


def error_of(code: int, reword: Reword = str) -> Error | None:
    """What a call has reported that the calling thread has just made."""
    return last_error(reword) if code else None


def local_experts(experts: int, rank: int, ranks: int) -> range:
    fewest, larger = divmod(experts, ranks)
    first = rank * fewest + min(rank, larger)
    return range(first, first + fewest + (rank < larger))


def measure(function: str, shape: Shape, *numbers: int) -> int:
    size = ctypes.c_uint64()
    succeed(getattr(load(), function)(SHAPE.pack(*shape), *numbers, ctypes.byref(size)))
    return size.value


def handle_bytes(shape: Shape, ranks: int, tokens: int, capacity: int) -> int:
    return measure("expertd_handle_bytes", shape, ranks, tokens, capacity)


def slot_bytes(*, ranks: int, hidden: int, experts: int, topk: int, max_tokens: int) -> int:
    """The `slot_bytes` with which expert-layout calls of this shape can be split."""
    shape = Shape(EXPERT_LAYOUT, BF16, hidden, experts, topk, max_tokens)
    return measure("expertd_slot_bytes", shape, ranks)


def staging_bytes(
    *, ranks: int, hidden: int, experts: int, topk: int, max_tokens: int, by_expert: bool
) -> int:
    """The `staging_bytes` with which the daemon placement takes ordinary tensors of this shape."""
    layout = EXPERT_LAYOUT if by_expert else TOKEN_LAYOUT
    shapes = (Shape(layout, form, hidden, experts, topk, max_tokens) for form in (BF16, CAST_FP8))
    return max(
        measure("expertd_staging_bytes", shape, ranks, max_tokens, ranks * max_tokens)
        for shape in shapes
    )
