"""The ops of the namespace expertd, and their gradients.

A dispatch copies each token to its rows and a combine adds those up, so each is the other's
gradient. An output that a call does not have is an empty tensor, since ops cannot return None.
"""

from typing import Any

import torch
from torch import Tensor

from expertd.errors import ArgumentError
from expertd.handle import PackedHandle
from expertd.training._terms import ANY_HIDDEN, Terms


def _rows(x: Tensor) -> Tensor:
    if x.dtype is not torch.bfloat16:
        raise ArgumentError(f"`x` is {x.dtype}; it must be bfloat16")
    return x.contiguous()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _handle(routing: Tensor, terms: Terms, tokens: int, rows: int) -> PackedHandle:
    if routing.shape != (terms.routing_size(tokens, rows),):
        raise ArgumentError(
            f"`routing` is not that of a dispatch of {tokens} tokens to {rows} rows"
        )
    return PackedHandle(routing, terms.form(tokens, rows))


def _clear_unused(ids: Tensor | None, terms: Terms, *outputs: Tensor | None) -> None:
    """The token layout leaves the rows that no token takes as they were."""
    if ids is None or terms.capacity is None:
        return
    unused = (ids < 0).all(1, keepdim=True)
    for tensor in outputs:
        if tensor is not None:
            tensor.masked_fill_(unused, 0)


@torch.library.custom_op("expertd::count", mutates_args=())
def count(ids: Tensor, terms: str) -> Tensor:
    """The rows that a dispatch of `ids` delivers, on the host. It is an op of its own because
    Inductor cannot take sizes from the results of an op that has effects."""
    t = Terms.of(terms)
    counts = t.group.count(ids.contiguous(), t.experts, ANY_HIDDEN, layout=t.layout, **t.options)
    return torch.tensor(counts.rows, device="cpu")


@count.register_fake
def _(ids: Tensor, terms: str) -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.custom_op("expertd::dispatch", mutates_args=())
def dispatch(
    x: Tensor, ids: Tensor, probs: Tensor | None, rows: int, terms: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows, their probabilities and ids, [2, local experts] counts and ends, and the
    routing."""
    t, x = Terms.of(terms), _rows(x)
    batch = x, ids.contiguous(), t.experts
    options = {"weights": _contiguous(probs), "capacity": rows, **t.options}
    if t.expanded:
        out, _, weights, _, handle = t.group.dispatch_expanded(
            *batch, padding="zero_all", **options
        )
        out_ids = None
    else:
        out, _, out_ids, weights, _, by_token = t.group.dispatch(*batch, **options)
        assert isinstance(by_token, PackedHandle)
        handle = by_token
    _clear_unused(out_ids, t, out, weights)
    return (
        out,
        x.new_empty(0, dtype=torch.float32) if weights is None else weights,
        ids.new_empty(0) if out_ids is None else out_ids,
        torch.stack((handle.expert_counts, handle.padding_ends)),
        handle.memory,
    )


@dispatch.register_fake
def _(
    x: Tensor, ids: Tensor, probs: Tensor | None, rows: int, terms: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    t, (tokens, hidden) = Terms.of(terms), x.shape
    return (
        x.new_empty(rows, hidden),
        x.new_empty((0,) if probs is None else t.row_probs_shape(rows), dtype=torch.float32),
        ids.new_empty((0,) if t.expanded else (rows, t.topk)),
        x.new_empty(2, t.local_experts, dtype=torch.int32),
        x.new_empty(t.routing_size(tokens, rows), dtype=torch.int32),
    )


@torch.library.custom_op("expertd::redispatch", mutates_args=())
def redispatch(x: Tensor, routing: Tensor, rows: int, terms: str) -> Tensor:
    t, x = Terms.of(terms), _rows(x)
    handle = _handle(routing, t, len(x), rows)
    if t.expanded:
        return t.group.redispatch_expanded(x, handle, padding="zero_all", sms=t.sms).x
    id_type = None if t.capacity is None else torch.int32
    got = t.group.redispatch(x, handle, id_type=id_type, sms=t.sms)
    _clear_unused(got.ids, t, got.x)
    return got.x


@redispatch.register_fake
def _(x: Tensor, routing: Tensor, rows: int, terms: str) -> Tensor:
    return x.new_empty(rows, x.shape[1])


@torch.library.custom_op("expertd::combine", mutates_args=())
def combine(
    x: Tensor,
    routing: Tensor,
    tokens: int,
    terms: str,
    probs: Tensor | None,
    row_probs: Tensor | None,
) -> Tensor:
    """With `probs`, each row counts by its probability. `row_probs` are the same values as the
    dispatch delivered them: the gradient goes to those, and home with that dispatch's own."""
    t = Terms.of(terms)
    handle = _handle(routing, t, tokens, len(x))
    return t.group.combine(x.contiguous(), handle, weights=_contiguous(probs), sms=t.sms).x


@combine.register_fake
def _(
    x: Tensor,
    routing: Tensor,
    tokens: int,
    terms: str,
    probs: Tensor | None,
    row_probs: Tensor | None,
) -> Tensor:
    return x.new_empty(tokens, x.shape[1])


@torch.library.custom_op("expertd::combine_with_probs", mutates_args=())
def combine_with_probs(
    x: Tensor, row_probs: Tensor, routing: Tensor, tokens: int, terms: str
) -> tuple[Tensor, Tensor]:
    """The gradient of a dispatch that has delivered probabilities."""
    t = Terms.of(terms)
    handle = _handle(routing, t, tokens, len(x))
    out, probs, _ = t.group.combine(
        x.contiguous(), handle, row_weights=row_probs.contiguous(), sms=t.sms
    )
    assert probs is not None
    return out, probs


@combine_with_probs.register_fake
def _(
    x: Tensor, row_probs: Tensor, routing: Tensor, tokens: int, terms: str
) -> tuple[Tensor, Tensor]:
    return x.new_empty(tokens, x.shape[1]), row_probs.new_empty(tokens, Terms.of(terms).topk)


def _keep_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, _, ctx.terms = inputs
    ctx.tokens = x.shape[0]
    ctx.save_for_backward(output[2], output[4])


def _dispatch_gradient(ctx: Any, rows: Tensor, row_probs: Tensor, *_: Any) -> tuple[Any, ...]:
    ids, routing = ctx.saved_tensors
    if not ctx.needs_input_grad[2]:
        return combine(rows, routing, ctx.tokens, ctx.terms, None, None), None, None, None, None
    if not Terms.of(ctx.terms).expanded:
        row_probs = torch.where(ids >= 0, row_probs, 0)
    x, probs = combine_with_probs(rows, row_probs, routing, ctx.tokens, ctx.terms)
    return x, None, probs, None, None


def _keep_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, routing, _, ctx.terms, _, row_probs = inputs
    ctx.rows = x.shape[0]
    ctx.save_for_backward(routing, row_probs, None if row_probs is None else x)


def _combine_gradient(ctx: Any, sums: Tensor) -> tuple[Any, ...]:
    routing, row_probs, x = ctx.saved_tensors
    rows = redispatch(sums, routing, ctx.rows, ctx.terms)
    if row_probs is None:
        return rows, None, None, None, None, None
    of_probs = (rows.float() * x).sum(1) if ctx.needs_input_grad[5] else None
    return (rows * row_probs[:, None]).to(x.dtype), None, None, None, None, of_probs


dispatch.register_autograd(_dispatch_gradient, setup_context=_keep_dispatch)
combine.register_autograd(_combine_gradient, setup_context=_keep_combine)

# Ranks compile on their own. None may drop, repeat or reorder what its peers take part in.
for _op in (count, dispatch, redispatch, combine, combine_with_probs):
    _op.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]
