"""expertd.Group: the expanded layout, opaque rows, the NVFP4 cast and pipelines."""

import pytest
import torch

import expertd
from expanded import Expanded, cast_to_nvfp4, garbage, untile
from ranks import RANKS
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close, assert_same, cast_to_fp8


@pytest.mark.parametrize("name", ["dispatch", "dispatch_expanded"])
def test_aligned_columns_hide_no_rows_behind_a_capacity(rank, name):
    batch = Batch(rank)
    options = {"cast": "fp8", "scale_layout": "aligned_column", "capacity": 5}
    with pytest.raises(expertd.ArgumentError, match="multiple of 4"):
        getattr(rank.group, name)(batch.x, batch.ids, EXPERTS, **options)


def test_a_write_to_one_part_of_a_tally_is_none_to_the_others(rank):
    tally = rank.group.tally(Batch(rank).ids, EXPERTS)
    weight = torch.ones(EXPERTS, device=rank.group.device, requires_grad=True)
    loss = (weight * tally.expert_counts).sum()
    tally.rank_counts.zero_()
    loss.backward()
    assert weight.grad.tolist() == tally.expert_counts.tolist()


@pytest.mark.parametrize("capacity", [None, 300])
def test_a_layer_in_the_expanded_layout(rank, capacity):
    group, batch = rank.group, Batch(rank)
    want = Expanded(batch, 8)
    with garbage():
        got = group.dispatch_expanded(
            *(batch.x, batch.ids, EXPERTS),
            weights=batch.weights,
            alignment=8,
            padding="zero_all",
            capacity=capacity,
        )
    assert got.counts == (None if capacity else want.counts)
    assert len(got.x) == len(got.weights) == (capacity or want.rows)
    assert got.handle.expert_counts.tolist() == want.counts
    assert got.handle.row_ends.tolist() == want.ends
    assert got.handle.padding_ends.tolist() == want.padding_ends
    assert got.handle.source_counts.tolist() == [len(tokens) for tokens in batch.arrivals()]
    numbers = [torch.arange(len(x), dtype=torch.int32) for x in batch.all_x]
    want.assert_holds(got.handle.source_tokens, want.of(numbers))
    want.assert_holds(got.x, want.of(batch.all_x), len(got.x))
    want.assert_holds(got.weights, want.weights(), len(got.x))

    back = group.combine(want.run_experts(got.x, got.weights), got.handle, row_weights=got.weights)
    assert_close(back.x, batch.layer_output())
    assert_same(back.weights, torch.where(batch.ids >= 0, batch.weights, 0))
    weighted = group.combine(want.run_experts(got.x, 1), got.handle, weights=batch.weights)
    assert_close(weighted.x, batch.layer_output())


def test_other_rows_go_the_same_way(rank):
    group, batch, other = rank.group, Batch(rank), Batch(rank, 1, hidden=256)
    want = Expanded(batch, 16)
    handle = group.dispatch_expanded(batch.x, batch.ids, EXPERTS, alignment=16).handle
    with garbage():
        got = group.redispatch_expanded(other.x, handle, cast="fp8", padding="zero")
    values, scales = cast_to_fp8(want.of(other.all_x))
    want.assert_holds(got.x.view(torch.uint8), values.view(torch.uint8), want.rows)
    want.assert_holds(got.scales, scales, want.rows)


def test_rows_and_scales_of_any_encoding_travel(rank):
    group, batch = rank.group, Batch(rank)
    all_rows = [x.view(torch.uint8) for x in batch.all_x]
    all_scales = [rows[:, 100:136].contiguous() for rows in all_rows]
    rows, scales = batch.mine(all_rows), batch.mine(all_scales).view(torch.float8_e4m3fn)
    bare = group.dispatch(rows, batch.ids, EXPERTS)
    assert bare.scales is None
    assert_same(bare.x, batch.delivered(all_rows))
    want = batch.delivered(all_scales).view(torch.float8_e4m3fn)
    assert_same(group.dispatch(rows, batch.ids, EXPERTS, scales=scales).scales, want)
    tiled = group.dispatch(rows, batch.ids, EXPERTS, scales=scales, scale_layout="tiled")
    assert_same(untile(tiled.scales)[: len(want)], want)


def test_the_nvfp4_cast(rank):
    group, batch, scale = rank.group, Batch(rank), torch.tensor(300.0)
    want = Expanded(batch, 1)
    got = group.dispatch_expanded(
        batch.x, batch.ids, EXPERTS, cast="nvfp4", scales=scale.to(rank.device)
    )
    values, scales = cast_to_nvfp4(want.of(batch.all_x), scale)
    assert_same(got.x, values)
    assert_same(got.scales, scales)


@pytest.mark.parametrize("scales", [(), (EXPERTS // RANKS,)])
def test_deep_eps_nvfp4_decode_dispatch(rank, scales):
    buffer, batch, scale = rank.buffer, Batch(rank), torch.tensor(300.0)
    call = (batch.x, batch.ids, MAX_TOKENS, EXPERTS)
    given = torch.full(scales, 300.0, device=rank.device)
    (rows, tiles), counts, handle, _, hook = buffer.low_latency_dispatch(
        *call, use_fp8=False, use_nvfp4=True, x_global_scale=given, return_recv_hook=True
    )
    hook()
    assert rows.shape == (RANKS * MAX_TOKENS, 256, 4)
    assert tiles.shape == (32, 4, 1, 4, 8, 4)
    batch.assert_by_expert(rows.permute(2, 0, 1), counts, lambda x: cast_to_nvfp4(x, scale)[0])
    by_row = untile(tiles.permute(5, 2, 4, 0, 1, 3))
    batch.assert_by_expert(by_row, counts, lambda x: cast_to_nvfp4(x, scale)[1])
    ones = torch.ones(4, RANKS * MAX_TOKENS, 512, dtype=torch.bfloat16, device=rank.device)
    out, _, _ = buffer.low_latency_combine(ones, batch.ids, batch.weights, handle)
    assert_close(out[:, 0], (batch.weights * (batch.ids >= 0)).sum(1).cpu())

    unequal = torch.arange(4.0, device=rank.device)
    for words, options in [
        ("use_fp8=False", {"x_global_scale": given}),
        ("x_global_scale", {"use_fp8": False}),
        ("must be equal", {"use_fp8": False, "x_global_scale": unequal}),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            buffer.low_latency_dispatch(*call, use_nvfp4=True, **options)


def test_bad_arguments_are_named(rank):
    group, batch = rank.group, Batch(rank)
    x, ids, by_token = batch.x, batch.ids, group.dispatch(batch.x, batch.ids, EXPERTS)
    got = group.dispatch_expanded(x, ids, EXPERTS)
    odd = x.view(torch.uint8)[:, :6].contiguous()
    for words, call in [
        ("alignment", lambda: group.dispatch_expanded(x, ids, EXPERTS, alignment=0)),
        ("`padding`", lambda: group.dispatch_expanded(x, ids, EXPERTS, padding=True)),
        ("capacity", lambda: group.dispatch_expanded(x, ids, EXPERTS, capacity=-1)),
        ("max_tokens", lambda: group.dispatch_expanded(x, ids, EXPERTS, max_tokens=6)),
        ("`cast`", lambda: group.dispatch_expanded(x, ids, EXPERTS, cast="nvfp4")),
        ("`scales`", lambda: group.dispatch(x, ids, EXPERTS, cast="nvfp4", scales=batch.weights)),
        ("`scales`", lambda: group.dispatch(x.view(torch.uint8), ids, EXPERTS, scales=odd)),
        ("`handle`", lambda: group.redispatch_expanded(x, by_token.handle)),
        ("`handle`", lambda: group.redispatch(x, got.handle)),
        ("`order`", lambda: group.combine(got.x, got.handle, order="fast")),
        ("`row_weights`", lambda: group.combine(got.x, got.handle, row_weights=batch.weights)),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            call()


def test_messages_go_round_a_ring_in_order(rank):
    after, before = (rank.index + 1) % RANKS, (rank.index - 1) % RANKS

    def message(source, number):
        return torch.arange(100 * number, device=rank.device) + 1000 * source

    with rank.join(pipe_bytes=4096, pipe_depth=3) as group:
        for number in range(3):
            group.send(message(rank.index, number), after)
        for number in range(3):
            got = torch.empty_like(message(before, number))
            group.receive(got, before)
            assert_same(got, message(before, number))
        with pytest.raises(expertd.ArgumentError, match="pipe_bytes"):
            group.send(message(0, 6), after)
        with pytest.raises(expertd.ArgumentError, match="contiguous"):
            group.send(message(0, 2)[::2], after)
        group.barrier()
