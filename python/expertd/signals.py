from __future__ import annotations

from typing import NamedTuple

import torch


class Signals(NamedTuple):
    """How the kernel that writes a combine's rows says that some are complete, so that the combine
    can run beside it. The caller zeroes `words` before both."""

    words: torch.Tensor
    """int32 [local experts, signals of an expert]. It may have any shape, and be longer."""
    value: int
    """Rows are complete once their word has reached this."""
    rows: int = 0
    """The consecutive rows of an expert that one word stands for; 0 means all."""
    sms: int = 0
    """The SMs that send. 0 means the call's, but at most a quarter of the GPU's."""
