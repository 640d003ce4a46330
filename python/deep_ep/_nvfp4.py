"""The NVFP4 decode dispatch, as DeepEP's hybrid-ep branch offers it."""

from __future__ import annotations

import torch
from torch.utils.weak import WeakIdKeyDictionary

import expertd

_uniform = WeakIdKeyDictionary()


def global_scale(given: torch.Tensor | None, use_fp8: bool) -> torch.Tensor:
    """A token is cast once for all its experts, so scales by expert must all be the same.

    Refusing others waits for the device, so that is done once for each tensor. Later calls, and a
    capture, take NaN for scales that differ. A capture trusts a tensor that has passed.
    """
    if given is None or given.numel() == 0 or use_fp8:
        raise expertd.ArgumentError("`use_nvfp4` needs `x_global_scale`, and `use_fp8=False`")
    if given.numel() == 1:
        return given
    first = given[(0,) * given.dim()]
    passed, captures = given in _uniform, given.is_cuda and torch.cuda.is_current_stream_capturing()
    if passed and captures:
        return first
    equal = (given == first).all()
    if passed or captures:
        return torch.where(equal, first, torch.nan)
    if not equal:
        raise expertd.ArgumentError("`x_global_scale` has several values; they must be equal")
    _uniform[given] = True
    return first


def with_experts_last(
    rows: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Views: [rows, hidden / 2, experts] and [32, 4, row tiles, 4, words, experts]."""
    return rows.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)
