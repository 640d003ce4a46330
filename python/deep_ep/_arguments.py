"""Checks of DeepEP's arguments, for those that the binding does not see as they were given."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, SupportsIndex, TypeVar

import torch

from deep_ep.events import EventHandle, EventOverlap
from expertd import ArgumentError

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias = torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None] | None

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# What each argument is, by its name. The first match counts.
_KINDS: dict[str, tuple[str, type | tuple[type, ...]]] = {
    r"x|t|topk_\w+|is_token_in_rank|num_tokens_per_\w+|\w+_stats": ("a tensor", torch.Tensor),
    r"num_\w+|hidden|expert_alignment": ("an integer", SupportsIndex),
    r"previous_event\w*": ("an event", (EventHandle, EventOverlap)),
}
_NEVER_NONE = ("x", "t", "topk_idx", "num_experts", "num_max_dispatch_tokens_per_rank")


def refuse_wrong_types(given: Mapping[str, object]) -> None:
    """Follows an exception that a wrong type can cause, so that good calls pay for no check."""
    wrong = []
    for name, value in given.items():
        values = value if name == "x" and isinstance(value, tuple) else (value,)
        kind = next((kind for names, kind in _KINDS.items() if re.fullmatch(names, name)), None)
        if name == "config" and value is not None and not hasattr(value, "num_sms"):
            wrong.append((False, name, value, "a Config"))
        if kind and (value is not None or name in _NEVER_NONE):
            found = [each for each in values if not isinstance(each, kind[1])]
            wrong += [(each is None, name, each, kind[0]) for each in found]
    if wrong:
        # Some calls allow None for those arguments, so it is the last suspect.
        _, name, value, wanted = min(wrong, key=lambda suspect: suspect[0])
        message = f"`{name}` is of the type {type(value).__name__}; it must be {wanted}"
        raise ArgumentError(message) from None


def naming_wrong_types(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(call)
    def named(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return call(*arguments, **keywords)
        except (AttributeError, TypeError):
            refuse_wrong_types(inspect.signature(call).bind(*arguments, **keywords).arguments)
            raise

    return named


def refusal(name: str, tensor: torch.Tensor, wanted: str) -> ArgumentError:
    found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
    if not tensor.is_contiguous():
        found += f" with strides {list(tensor.stride())}"
    return ArgumentError(f"`{name}` is {found}; it must be {wanted}")


def require(
    name: str,
    tensor: torch.Tensor | None,
    dtype: torch.dtype,
    shape: Sequence[int],
    device: torch.device,
) -> None:
    """Refuses all but None and a contiguous tensor that is as described."""
    if tensor is None:
        return
    found = tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous()
    if found != (dtype, shape, device, True):
        raise refusal(name, tensor, f"contiguous {dtype} {list(shape)} on {device}")


def require_even(experts: int, ranks: int) -> None:
    if experts <= 0 or experts % ranks:
        raise ArgumentError(
            f"`num_experts` is {experts}; it must be a multiple of the {ranks} ranks"
        )


def list_biases(bias: Bias) -> tuple[torch.Tensor, ...]:
    if bias is None:
        return ()
    if isinstance(bias, torch.Tensor):
        return (bias,)
    if not isinstance(bias, tuple) or len(bias) != 2:
        raise ArgumentError("`bias` must be a tensor, or a tuple of two")
    return tuple(each for each in bias if each is not None)


def as_type(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bytes. An empty tensor has no strides that a view could go by."""
    if rows.dim() != 2 or rows.numel() != 0:
        return rows.view(dtype)
    width = rows.shape[1] * rows.dtype.itemsize // dtype.itemsize
    return rows.new_empty(len(rows), width, dtype=dtype)
