"""A combine whose ids have another shape than its dispatch's, which the library does not take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from expertd.devices import on_stream
from expertd.errors import ArgumentError, OperationError
from expertd.handle import Handle
from expertd.results import Combined

if TYPE_CHECKING:
    from expertd.group import Group


def combine(
    group: Group,
    run: Callable[..., Combined],
    lane: int,
    x: Tensor,
    handle: Handle,
    ids: Tensor,
    weights: Tensor | None,
    biases: Sequence[Tensor],
    out: Tensor | None,
    split: bool,
    stream: torch.cuda.Stream | None,
) -> Combined:
    """`run` is the caller's Group.combine, which lacks only the options that are given here."""
    tokens, hidden = handle.tokens, x.shape[-1]
    result = x.new_empty(len(ids), hidden) if out is None else out
    with on_stream(stream):
        fitted = _fit(ids, weights, tokens, handle.topk)
        sums = result[:tokens] if len(ids) >= tokens else x.new_empty(tokens, hidden)
    if isinstance(fitted, str):
        run(stream=stream)  # The peers need this rank's rows all the same.
        group.synchronize(stream, lane)
        message = f'combine on lane {lane} of group "{group.name}" failed: {fitted}'
        raise OperationError(message, "INVALID_ARGUMENT", "combine", lane, -1, group.rank)
    got = run(ids=fitted[0], weights=fitted[1], biases=biases, out=sums, split=split, stream=stream)

    def finish(stream: torch.cuda.Stream | None = None) -> None:
        if got.receive is not None:
            got.receive(stream)
        with on_stream(stream), torch.inference_mode():
            if len(result) < tokens:
                result.copy_(sums[: len(result)])
            else:
                result[tokens:].zero_()

    if got.receive is None:
        finish(stream)
    whole = Combined(result, None, got.receive and finish)
    whole.missing = got.missing
    return whole


def _fit(
    ids: Tensor, weights: Tensor | None, tokens: int, topk: int
) -> tuple[Tensor, Tensor] | str:
    """Returns [tokens, topk] ids and weights with the same sums, or why there can be none.

    Smaller ones are padded. Of larger ones the host must see that the surplus names nothing new.
    """
    if weights is None:
        weights = torch.ones_like(ids, dtype=torch.float32)
    if len(ids) > tokens or ids.shape[1] > topk:
        if ids.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(
                f"`ids` is {list(ids.shape)}; in a graph it cannot be larger than the "
                f"{[tokens, topk]} that were dispatched"
            )
        ids, weights = _merge_repeats(ids, weights)
        surplus = ids >= 0
        surplus[:tokens, :topk] = False
        if surplus.any():
            token = int(surplus.any(1).nonzero()[0])
            return f"token {token} has expert ids to which it was not dispatched"
    # A negative padding cuts.
    padding = 0, topk - ids.shape[1], 0, tokens - len(ids)
    pad = torch.nn.functional.pad
    return pad(ids, padding, value=-1).contiguous(), pad(weights, padding).contiguous()


def _merge_repeats(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Names each of a token's experts once, with the sum of its weights, and puts -1 last."""
    alike = ids[:, :, None] == ids[:, None, :]
    spare = (ids < 0) | alike.tril(-1).any(2)
    order = spare.byte().argsort(dim=1, stable=True)
    sums = torch.where(alike, weights[:, None, :], 0).sum(2)
    return ids.masked_fill(spare, -1).gather(1, order), sums.gather(1, order)
