"""deep_ep's get_dispatch_layout, dispatch and combine."""

import pytest
import torch

import deep_ep
from layers import dispatch, prefill_layer
from ranks import RANKS
from reference import (
    EXPERTS,
    MAX_TOKENS,
    Batch,
    assert_close,
    assert_same,
    cast_to_fp8,
    pack_ue8m0,
)


def test_the_layout_is_the_same_before_and_after_the_first_dispatch(rank):
    buffer, batch = rank.new_buffer(), Batch(rank)
    in_rank = batch.in_rank(rank.index)
    for _ in range(2):
        by_rank, by_node, by_expert, got_in_rank, event = buffer.get_dispatch_layout(
            batch.ids, EXPERTS
        )
        assert by_node is None and event.event is None
        assert_same(by_rank, in_rank.sum(0).int())
        assert_same(by_expert, torch.stack([(batch.ids == e).sum() for e in range(EXPERTS)]).int())
        assert_same(got_in_rank, in_rank)
        dispatch(buffer, batch)
    buffer.destroy()


@pytest.mark.parametrize("tokens", [(24, 7, 17), (0, 9, 0), (0, 0, 0), (900, 40, 500)], ids=str)
def test_dispatch_and_combine_equal_the_reference(rank, tokens):
    batch = Batch(rank, tokens=tokens)
    rows, ids, weights, counts, handle, event = dispatch(rank.buffer, batch, expert_alignment=8)
    want_ids, want_weights, want_counts = batch.delivered_routing()
    assert_same(rows, batch.delivered(batch.all_x))
    assert_same(ids, want_ids)
    assert_same(weights, want_weights)
    assert counts == [(count + 7) // 8 * 8 for count in want_counts]
    assert event.event is None

    prefix, _, _, source_tokens, in_rank, _ = handle
    arrivals = batch.arrivals()
    assert prefix[:, rank.index].tolist() == torch.tensor([*map(len, arrivals)]).cumsum(0).tolist()
    assert_same(source_tokens, torch.cat(arrivals).int())
    assert_same(in_rank, batch.in_rank(rank.index))

    outputs = batch.run_experts_by_token(rows, ids, weights)
    out, out_weights, _ = rank.buffer.combine(outputs, handle, topk_weights=weights)
    assert_close(out, batch.layer_output())
    assert_same(out_weights, batch.weights * (batch.ids >= 0))


@pytest.mark.parametrize("form", ["rows", "columns", "ue8m0"])
def test_fp8_rows_arrive_with_row_major_scales(rank, form):
    batch = Batch(rank, hidden=1024)
    all_rows, all_scales = zip(*(cast_to_fp8(x, True) for x in batch.all_x), strict=True)
    if form == "ue8m0":
        all_scales = [pack_ue8m0(scales) for scales in all_scales]
    scales = batch.mine(all_scales)
    x = (batch.mine(all_rows), scales if form == "rows" else scales.T.contiguous().T)
    (rows, scales), *_ = dispatch(rank.buffer, batch, x=x)
    assert_same(rows, batch.delivered(all_rows))
    assert_same(scales, batch.delivered(all_scales))
    assert scales.is_contiguous()


def test_a_cached_handle_routes_rows_of_any_type(rank):
    batch = Batch(rank)
    handle = dispatch(rank.buffer, batch)[4]
    wide = [x.float().repeat(1, 2) for x in batch.all_x]
    rows, *rest, event = rank.buffer.dispatch(batch.mine(wide), handle)
    assert_same(rows, batch.delivered(wide))
    assert rest == [None] * 4 and isinstance(event, deep_ep.EventOverlap)


@pytest.mark.parametrize("async_finish", [False, True])
def test_dispatch_without_ids_follows_is_token_in_rank(rank, async_finish):
    batch = Batch(rank)
    rows, ids, weights, counts, handle, event = dispatch(
        rank.buffer, batch, topk_idx=None, topk_weights=None, async_finish=async_finish
    )
    with event:
        assert ids is None and weights is None
    assert_same(rows, batch.delivered(batch.all_x))
    assert counts == batch.delivered_routing()[2]
    assert_close(rank.buffer.combine(rows, handle)[0], batch.sum_of_copies())


def test_num_worst_tokens_pads_the_outputs(rank):
    batch, worst = Batch(rank), RANKS * MAX_TOKENS
    rows, ids, weights, counts, handle, _ = dispatch(rank.buffer, batch, num_worst_tokens=worst)
    want = batch.delivered(batch.all_x)
    assert len(rows) == len(ids) == len(weights) == worst and counts == []
    assert_same(rows[: len(want)], want)
    assert (ids[len(want) :] == -1).all()
    rows[len(want) :] = torch.nan
    assert_close(rank.buffer.combine(rows, handle)[0], batch.sum_of_copies())
    out, out_weights, _ = rank.buffer.combine(rows[: len(want)], handle, weights[: len(want)])
    assert_close(out, batch.sum_of_copies())
    assert_same(out_weights, batch.weights * (batch.ids >= 0))


@pytest.mark.parametrize("with_ids", [True, False])
def test_combine_sums_weights_of_another_width(rank, with_ids):
    batch, options = Batch(rank), {} if with_ids else {"topk_idx": None, "topk_weights": None}
    rows, _, _, _, handle, _ = dispatch(rank.buffer, batch, **options)
    copies = batch.in_rank(rank.index).sum(1, keepdim=True)
    for width in (1, 3) if with_ids else (1, 8):
        weights = rows[:, :width].float().contiguous()
        _, summed, event = rank.buffer.combine(rows, handle, weights, async_finish=True)
        event.current_stream_wait()
        assert torch.equal(summed.cpu(), batch.x[:, :width].cpu().float() * copies)


def test_combine_adds_biases(rank):
    batch = Batch(rank)
    rows, _, _, _, handle, _ = dispatch(rank.buffer, batch)
    first, second = Batch(rank, 1).x, Batch(rank, 2).x
    for bias, added in [(first, first), ((first, second), first.float() + second)]:
        out, weights, _ = rank.buffer.combine(rows, handle, bias=bias)
        assert_close(out, batch.sum_of_copies() + added.cpu())
        assert weights is None


@pytest.mark.parametrize(
    ("previous", "async_finish", "on_comm_stream"),
    [(False, True, False), (True, False, False), (True, True, False), (True, True, True)],
)
def test_events_order_the_calls(rank, previous, async_finish, on_comm_stream):
    batch, later = Batch(rank), Batch(rank, 1)
    if rank.device.type == "cuda":
        torch.cuda._sleep(20_000_000)  # A call that does not wait then reads the old inputs.
    batch.load(later)

    def options():
        return {
            "previous_event": rank.buffer.capture() if previous else None,
            "async_finish": async_finish,
            "allocate_on_comm_stream": on_comm_stream,
        }

    assert_close(prefill_layer(rank.buffer, batch, options), batch.layer_output())
    *_, event = rank.buffer.get_dispatch_layout(batch.ids, EXPERTS, **options())
    assert isinstance(event.event, deep_ep.EventHandle) == async_finish


def test_handles_stay_valid_and_combine_in_any_order(rank):
    batches = [Batch(rank, seed) for seed in range(3)]
    results = [dispatch(rank.buffer, batch, config=deep_ep.Config(4)) for batch in batches]
    for batch, (rows, _, _, _, handle, _) in reversed(list(zip(batches, results, strict=True))):
        copy = rows.clone()
        rows.set_()  # As SGLang does with what it has used.
        assert_close(rank.buffer.combine(copy, handle)[0], batch.sum_of_copies())


def test_refusals_name_the_argument(rank):
    buffer, batch = rank.buffer, Batch(rank)
    rows, _, _, _, handle, _ = dispatch(buffer, batch)
    for name, call in [
        ("num_experts", lambda: buffer.get_dispatch_layout(batch.ids, EXPERTS + 1)),
        ("num_tokens_per_expert", lambda: buffer.dispatch(batch.x)),
        ("topk_idx", lambda: dispatch(buffer, batch, topk_idx=None)),
        ("topk_idx", lambda: dispatch(buffer, batch, handle=handle)),
        ("expert_alignment", lambda: dispatch(buffer, batch, expert_alignment=0)),
        ("handle", lambda: buffer.combine(rows, tuple(handle))),
        ("`bias`", lambda: buffer.combine(rows, handle, bias=[batch.x])),
        ("`bias`", lambda: buffer.combine(rows, handle, bias=batch.x.float())),
        ("`topk_weights`", lambda: buffer.combine(rows, handle, rows.float())),
        ("`topk_idx`", lambda: dispatch(buffer, batch, topk_idx=batch.ids[1:])),
        ("num_nvl_bytes", lambda: dispatch(rank.new_buffer(prefill_bytes=0), batch)),
    ]:
        with pytest.raises(ValueError, match=name):
            call()
