"""Calls to a deep_ep.Buffer or an expertd.Group that several tests make."""

import contextlib

import pytest
import torch

import expertd
from reference import EXPERTS, MAX_TOKENS


@contextlib.contextmanager
def failing(buffer, words):
    """The block's call must fail. On a GPU its error may come only from the check behind it."""
    with pytest.raises(expertd.Error, match=words):
        yield
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        buffer.check()


def layout_of(buffer, ids, experts=EXPERTS):
    by_rank, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
    return {
        "num_tokens_per_rank": by_rank,
        "num_tokens_per_expert": by_expert,
        "is_token_in_rank": in_rank,
    }


def dispatch(buffer, batch, **overrides):
    layout = layout_of(buffer, batch.ids, batch.experts)
    rows = {"x": batch.x, "topk_idx": batch.ids, "topk_weights": batch.weights}
    return buffer.dispatch(**rows | layout | overrides)


def prefill_layer(buffer, batch, options=dict, **overrides):
    """`options` gives the stream arguments of each call."""
    rows, ids, weights, _, handle, event = dispatch(buffer, batch, **options(), **overrides)
    finish(event)
    outputs = batch.run_experts_by_token(rows, ids, weights)
    out, _, event = buffer.combine(outputs, handle, **options())
    finish(event)
    return out


def decode_dispatch(buffer, batch, max_tokens=MAX_TOKENS, use_fp8=False, **options):
    return buffer.low_latency_dispatch(
        batch.x, batch.ids, max_tokens, batch.experts, use_fp8=use_fp8, **options
    )


def decode_layer(buffer, batch, max_tokens=MAX_TOKENS, **options):
    rows, _, handle, event, hook = decode_dispatch(buffer, batch, max_tokens, **options)
    finish(event, hook)
    out, event, hook = buffer.low_latency_combine(
        batch.run_experts(rows), batch.ids, batch.weights, handle, **options
    )
    finish(event, hook)
    return out


def finish(event, hook=None):
    if event.event is not None:
        event.current_stream_wait()
    if hook is not None:
        hook()


def token_layer(group, batch, **options):
    got = group.dispatch(batch.x, batch.ids, batch.experts, weights=batch.weights, **options)
    rows = batch.run_experts_by_token(got.x, got.ids, got.weights)
    return got, group.combine(rows, got.handle, **options).x


def expert_layer(group, batch, **options):
    got = group.dispatch_by_expert(batch.x, batch.ids, batch.experts, MAX_TOKENS, **options)
    rows = batch.run_experts(got.x)
    return got, group.combine(rows, got.handle, weights=batch.weights, **options).x
