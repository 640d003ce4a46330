"""The exceptions of the package."""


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
    """An accepted operation failed. `rank` is the rank at fault, or -1 if there is none."""

    def __init__(
        self,
        message: str,
        code: str = "UNKNOWN",
        operation: str = "",
        lane: int = -1,
        sequence: int = -1,
        rank: int = -1,
    ) -> None:
        super().__init__(message, code)
        self.operation = operation
        self.lane = lane
        self.sequence = sequence
        self.rank = rank
