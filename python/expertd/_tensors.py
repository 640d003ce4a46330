"""Checking the caller's tensors, which C sees only as addresses, and allocating outputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from expertd.errors import ArgumentError

Spec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""The shape, strides and type of an output."""
Empty = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
"""Allocates a Spec."""

_ID_TYPES = {torch.int32: 0, torch.int64: 1}


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def dense(shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    if len(shape) == 2:
        return shape, (shape[1], 1), dtype
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype


def empty_on(device: torch.device) -> Callable[[], Empty]:
    """Returns what gives the calling thread's way to allocate on `device`.

    The functions with which compiled PyTorch code allocates skip the dispatcher, which takes more
    time than the allocation. They know only the current GPU.
    """
    compiled: Any = torch._C._dynamo.guards
    if device.type == "cpu":
        return lambda: compiled._empty_strided_cpu
    index, current_gpu = device.index, torch._C._cuda_getDevice

    def elsewhere(
        shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return lambda: compiled._empty_strided_cuda if current_gpu() == index else elsewhere


def refusal(name: str, tensor: torch.Tensor, wanted: str) -> ArgumentError:
    found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    if not tensor.is_contiguous():
        found += f" with strides {list(tensor.stride())}"
    return ArgumentError(f"`{name}` is {found}; it must be {wanted}")


def address(
    name: str,
    tensor: torch.Tensor | None,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: torch.device,
) -> int:
    """The address of a contiguous tensor that is as described, or 0 for None."""
    if tensor is None:
        return 0
    if (
        tensor.dtype is not dtype
        or tensor.shape != shape
        or tensor.device != device
        or not tensor.is_contiguous()
    ):
        raise refusal(name, tensor, f"contiguous {dtype} {list(shape)} on {device}")
    return tensor.data_ptr()


def pointer(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def describe_ids(ids: torch.Tensor, device: torch.device) -> tuple[int, int, int]:
    """Returns tokens, topk and the expertd_id_type."""
    id_type, shape = _ID_TYPES.get(ids.dtype), ids.shape
    if id_type is None or len(shape) != 2 or ids.device != device or not ids.is_contiguous():
        raise refusal("ids", ids, f"contiguous int32 or int64 [tokens, topk] on {device}")
    return shape[0], shape[1], id_type
