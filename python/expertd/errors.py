"""The exceptions of the package."""

from typing import NamedTuple


class Disagreement(NamedTuple):
    """What two ranks gave for one field of an operation, in the terms of expertd.h."""

    field: str
    ranks: tuple[int, int]
    """This rank, and the other."""
    values: tuple[int, int]


class Error(RuntimeError):
    """Any failure. `code` is the name of a gRPC status code, such as "UNAVAILABLE"."""

    def __init__(self, message: str, code: str = "FAILED_PRECONDITION") -> None:
        super().__init__(message)
        self.code = code


class ArgumentError(Error, ValueError):
    """A call was refused. Nothing has changed, and no peer knows of it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "INVALID_ARGUMENT")


class OperationError(Error):
    """An accepted operation failed. `rank` is the rank at fault, or -1 if there is none.

    `disagreement` is None unless the ranks gave different arguments.
    """

    def __init__(
        self,
        message: str,
        code: str = "UNKNOWN",
        operation: str = "",
        lane: int = -1,
        sequence: int = -1,
        rank: int = -1,
        disagreement: Disagreement | None = None,
    ) -> None:
        super().__init__(message, code)
        self.operation = operation
        self.lane = lane
        self.sequence = sequence
        self.rank = rank
        self.disagreement = disagreement
