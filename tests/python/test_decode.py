"""deep_ep's low-latency calls."""

import time

import pytest
import torch

from layers import decode_dispatch, decode_layer, finish
from ranks import RANKS
from reference import (
    EXPERTS,
    HIDDEN,
    MAX_TOKENS,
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


def test_wait_statistics_grow_for_a_late_rank(rank):
    batch, late, lateness = Batch(rank), RANKS - 1, 0.6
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
        ("max_tokens", {"max_tokens": 6}),
        ("use_nvfp4", {"use_nvfp4": True}),
    ]:
        with pytest.raises((ValueError, TypeError), match=name):
            decode_dispatch(buffer, batch, **options)
    for name, options in [
        ("use_logfmt", {"use_logfmt": True}),
        ("zero_copy", {"zero_copy": True}),
        ("topk_idx", {"ids": batch.ids[1:]}),
        ("`out`", {"out": batch.x.float()}),
    ]:
        with pytest.raises((ValueError, NotImplementedError), match=name):
            combine(**options)
