"""deep_ep's low-latency calls."""

import time

import pytest
import torch

from deep_ep._nvfp4 import global_scale
from expanded import cast_to_nvfp4
from layers import decode_dispatch, decode_layer, failing, finish, prefill_layer
from ranks import RANKS, environment
from reference import (
    EXPERTS,
    HIDDEN,
    MAX_TOKENS,
    TOPK,
    Batch,
    assert_close,
    assert_same,
    cast_to_fp8,
    pack_ue8m0,
)

ROWS = RANKS * MAX_TOKENS
LOCAL = EXPERTS // RANKS
every_mode = pytest.mark.parametrize(
    "mode", [{}, {"async_finish": True}, {"return_recv_hook": True}], ids=str
)


@every_mode
def test_a_layer_equals_the_reference(rank, mode):
    for tokens in [(24, 7, 17), (1, 1, 1), (0, 3, 0), (0, 0, 0)]:
        batch = Batch(rank, tokens=tokens)
        assert_close(decode_layer(rank.buffer, batch, **mode), batch.layer_output())


@every_mode
def test_rows_counts_and_statistics(rank, mode):
    batch = Batch(rank)
    with torch.inference_mode(rank.index == 0):
        totals = torch.full((LOCAL,), 100, dtype=torch.int32, device=rank.device)
    rows, counts, _, event, hook = decode_dispatch(
        rank.buffer, batch, cumulative_local_expert_recv_stats=totals, **mode
    )
    assert (event.event is not None) == ("async_finish" in mode)
    assert (hook is not None) == ("return_recv_hook" in mode)
    finish(event, hook)
    assert rows.shape == (LOCAL, ROWS, HIDDEN) and rows.is_contiguous()
    batch.assert_by_expert(rows, counts)
    assert_same(totals, counts + 100)


def test_the_handle_tells_where_each_row_came_from(rank):
    batch = Batch(rank)
    source_tokens, ranges, *shape = decode_dispatch(rank.buffer, batch)[2]
    assert shape == [MAX_TOKENS, HIDDEN, EXPERTS]
    assert source_tokens.shape == (LOCAL, ROWS) and ranges.dtype is torch.int64
    for index, expert in enumerate(batch.local):
        for packed, want in zip(ranges[index].tolist(), batch.arrivals(expert), strict=True):
            first, count = divmod(packed, 1 << 32)
            assert source_tokens[index, first : first + count].tolist() == want.tolist()


@pytest.mark.parametrize(("rounded", "ue8m0"), [(False, False), (True, False), (True, True)])
def test_fp8_rows_have_column_major_scales(rank, rounded, ue8m0):
    batch = Batch(rank, hidden=1024)
    (rows, scales), counts, *_ = decode_dispatch(
        rank.buffer, batch, use_fp8=True, round_scale=rounded, use_ue8m0=ue8m0
    )
    words = 2 if ue8m0 else 8
    assert (scales.shape, scales.stride()) == ((LOCAL, ROWS, words), (words * ROWS, 1, ROWS))
    assert rows.is_contiguous()
    pack = pack_ue8m0 if ue8m0 else torch.clone
    batch.assert_by_expert(rows, counts, lambda x: cast_to_fp8(x, rounded)[0])
    batch.assert_by_expert(scales, counts, lambda x: pack(cast_to_fp8(x, rounded)[1]))


@every_mode
def test_zero_copy_sends_the_buffer_into_out(rank, mode):
    buffer, batch = rank.buffer, Batch(rank)
    rows, _, handle, _, _ = decode_dispatch(buffer, batch)
    buffer.get_next_low_latency_combine_buffer(handle)[:] = batch.run_experts(rows)
    out = torch.empty_like(batch.x)
    got, event, hook = buffer.low_latency_combine(
        torch.zeros_like(rows), batch.ids, batch.weights, handle, zero_copy=True, out=out, **mode
    )
    finish(event, hook)
    assert got is out
    assert_close(out, batch.layer_output())


def masked(ids, weights):
    ids, weights = ids.clone(), weights.clone()
    ids[:, 1], ids[::3], weights[:, 1] = -1, -1, torch.nan
    return ids, weights


def reordered(ids, weights):
    return ids.flip(1), weights.flip(1)


def fewer_tokens(ids, weights):
    return ids[: len(ids) // 2], weights[: len(ids) // 2]


def fewer_columns(ids, weights):
    return ids[:, [2, 0]].contiguous(), weights[:, [2, 0]].contiguous()


@every_mode
def test_combine_sums_the_experts_that_its_own_ids_name(rank, mode):
    for tokens in [(24, 7, 17), (2, 0, 5)]:
        batch = Batch(rank, tokens=tokens)
        rows, _, handle, _, _ = decode_dispatch(rank.buffer, batch)
        for change in (masked, reordered, fewer_tokens, fewer_columns):
            ids, weights = change(batch.ids, batch.weights)
            x = batch.x[: len(ids)]
            with torch.inference_mode():
                given = torch.empty_like(x) if rank.index else None
            out, event, hook = rank.buffer.low_latency_combine(
                batch.run_experts(rows), ids, weights, handle, out=given, **mode
            )
            finish(event, hook)
            gains = torch.where(ids >= 0, (ids + 1) * weights, 0).sum(1, keepdim=True)
            assert_close(out, (x.float() * gains).cpu())
            assert given is None or out is given


def test_combine_fails_for_an_expert_that_the_token_did_not_visit(rank):
    with environment(EXPERTD_WATCH="0"):
        buffer, batch = rank.new_buffer(), Batch(rank)
        rows, _, handle, _, _ = decode_dispatch(buffer, batch)
    ids = batch.ids.clone()
    ids[3, 0] = 5
    with failing(buffer, "token 3"):
        buffer.low_latency_combine(rows, ids, batch.weights, handle)
    assert_close(decode_layer(buffer, batch), batch.layer_output())
    buffer.destroy()


def test_sums_that_are_rounded_once_do_not_depend_on_where_the_experts_lie(rank):
    with environment(EXPERTD_ROUND_ONCE="1"):
        buffer = rank.new_buffer()
    for tokens, hook in [((24, 7, 17), False), ((24, 7, 17), True), ((3, 1, 0), False)]:
        batch = Batch(rank, tokens=tokens)
        x, ids, weights = (t.cpu() for t in (batch.x, batch.ids, batch.weights))
        total = torch.zeros(x.shape)
        for k in range(TOPK):
            row = (x.float() * (ids[:, k, None] + 1)).bfloat16()
            total = (total.double() + weights[:, k, None].double() * row.double()).float()
        for seed in range(2):
            places = torch.randperm(EXPERTS, generator=torch.Generator().manual_seed(seed))
            moved = torch.where(ids >= 0, places[ids], -1).to(rank.device)
            gains = (places.argsort()[batch.local] + 1).view(-1, 1, 1).to(rank.device)
            rows, _, handle, _, _ = buffer.low_latency_dispatch(
                batch.x, moved, MAX_TOKENS, EXPERTS, use_fp8=False
            )
            outputs = (rows.float() * gains).bfloat16()
            out, event, receive = buffer.low_latency_combine(
                outputs, moved, batch.weights, handle, return_recv_hook=hook
            )
            finish(event, receive)
            assert_same(out, total.bfloat16())
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    buffer.destroy()


def test_shapes_may_alternate_between_a_dispatch_and_its_combine(rank):
    """Calls of the last dispatch's shape take a shortcut, and no other call may."""
    buffer, usual = rank.new_buffer(), Batch(rank)
    others = Batch(rank, hidden=256), Batch(rank, topk=2), Batch(rank, experts=2 * EXPERTS)
    for batch, most in [*((other, MAX_TOKENS) for other in others), (usual, 2 * MAX_TOKENS)]:
        for _ in range(2):
            rows, _, handle, _, _ = decode_dispatch(buffer, usual)
        for _ in range(2):
            assert_close(decode_layer(buffer, batch, most), batch.layer_output())
        out = buffer.low_latency_combine(usual.run_experts(rows), usual.ids, usual.weights, handle)
        assert_close(out[0], usual.layer_output())
    buffer.destroy()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        decode_dispatch(buffer, usual, 2 * MAX_TOKENS)


def test_global_scales_are_checked_again_after_a_write(rank):
    batch, scales = Batch(rank), torch.ones(LOCAL, device=rank.device)
    options = {"use_nvfp4": True, "x_global_scale": scales}
    decode_dispatch(rank.buffer, batch, **options)
    scales[:] = first = torch.tensor(300.0)
    (rows, _), counts, *_ = decode_dispatch(rank.buffer, batch, **options)
    batch.assert_by_expert(rows.permute(2, 0, 1), counts, lambda x: cast_to_nvfp4(x, first)[0])
    scales[1] = 2
    assert global_scale(scales, use_fp8=False).isnan()


def test_wait_statistics_grow_for_a_late_rank(rank):
    batch, late, lateness = Batch(rank), RANKS - 1, 0.6
    with torch.inference_mode():
        costs = torch.full((2, RANKS), 7, dtype=torch.int64, device=rank.device)

    def line_up():
        costs.cpu()
        torch.distributed.barrier()
        if rank.buffer.rank == late:
            time.sleep(lateness)

    decode_dispatch(rank.buffer, batch)  # Joins, if no test has yet.
    line_up()
    rows, _, handle, _, _ = decode_dispatch(
        rank.buffer, batch, dispatch_wait_recv_cost_stats=costs[0]
    )
    line_up()
    _, _, hook = rank.buffer.low_latency_combine(
        rows,
        batch.ids,
        batch.weights,
        handle,
        return_recv_hook=True,
        combine_wait_recv_cost_stats=costs[1],
    )
    hook()
    assert (costs >= 7).all()
    if rank.buffer.rank != late:
        assert costs.argmax(1).tolist() == [late, late]


def test_refusals_name_the_argument(rank):
    buffer, batch = rank.buffer, Batch(rank)
    rows, counts, handle, _, _ = decode_dispatch(buffer, batch)

    def combine(ids=batch.ids, **options):
        buffer.low_latency_combine(rows, ids, batch.weights, handle, **options)

    for name, options in [
        ("use_ue8m0", {"use_fp8": True, "use_ue8m0": True}),
        ("return_recv_hook", {"async_finish": True, "return_recv_hook": True}),
        ("recv_stats", {"cumulative_local_expert_recv_stats": counts.long()}),
        ("num_rdma_bytes", {"max_tokens": 4096}),
        ("num_max_dispatch_tokens_per_rank", {"max_tokens": 6}),
        ("num_max_dispatch_tokens_per_rank", {"max_tokens": 0}),
        ("use_nvfp4", {"use_nvfp4": True}),
    ]:
        with pytest.raises((ValueError, TypeError), match=name):
            decode_dispatch(buffer, batch, **options)
    for name, options in [
        ("use_logfmt", {"use_logfmt": True}),
        ("zero_copy", {"zero_copy": True}),
        ("topk_idx", {"ids": batch.ids.float()}),
        ("topk_weights", {"ids": batch.ids[1:]}),
        ("`out`", {"out": batch.x.float()}),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=name):
            combine(**options)
