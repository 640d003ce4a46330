"""The operations of expertd.Group."""

import threading

import pytest
import torch

import expertd
from layers import expert_layer, token_layer
from ranks import RANKS
from reference import (
    EXPERTS,
    HIDDEN,
    MAX_TOKENS,
    TOPK,
    Batch,
    assert_close,
    assert_same,
    cast_to_fp8,
)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tokens": (0, 5, 24)},
        {"tokens": (0, 0, 0)},
        {"experts": 7, "topk": 1, "hidden": 16},
        {"experts": 64, "topk": 22, "hidden": 2880},
    ],
    ids=str,
)
def test_a_layer_equals_the_reference_in_both_layouts(rank, shape):
    batch = Batch(rank, **shape)
    assert list(rank.group.local_experts(batch.experts)) == batch.local
    got, out = token_layer(rank.group, batch)
    ids, weights, counts = batch.delivered_routing()
    assert_same(got.x, batch.delivered(batch.all_x))
    assert_same(got.ids, ids)
    assert_same(got.weights, weights)
    assert got.counts == counts == got.handle.expert_counts.tolist()
    assert got.handle.source_tokens.tolist() == torch.cat(batch.arrivals()).tolist()
    assert got.handle.source_counts.tolist() == [len(rows) for rows in batch.arrivals()]
    assert_close(out, batch.layer_output())

    got, out = expert_layer(rank.group, batch)
    batch.assert_by_expert(got.x, got.counts)
    assert_same(got.handle.expert_counts, got.counts)
    assert_close(out, batch.layer_output())


def test_a_batch_larger_than_a_slot_goes_through(rank):
    batch = Batch(rank, tokens=(700, 3, 300), hidden=2048)
    assert batch.all_x[0].nbytes > 2 * rank.group.slot_bytes
    assert_close(token_layer(rank.group, batch)[1], batch.layer_output())


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_rows_leave_while_the_host_reads_the_counts(rank, on_side_stream):
    """A batch of 2 MiB, or 512 tokens, leaves early unless it needs rounds, as one of 800 does.

    At times more rows come than the handle has room for that was made before the counts.
    """
    stream = torch.cuda.Stream() if on_side_stream and rank.device.type == "cuda" else None
    with rank.join(slot_bytes=3 << 20) as group:
        for tokens in [(9, 2, 5), (800, 520, 0), (512, 3, 600), (1, 600, 1)]:
            batch = Batch(rank, tokens=tokens, hidden=2048)
            group.synchronize()
            got = group.dispatch(batch.x, batch.ids, EXPERTS, weights=batch.weights, stream=stream)
            group.synchronize(stream)
            assert_same(got.x, batch.delivered(batch.all_x))
            assert got.counts == batch.delivered_routing()[2] == got.handle.expert_counts.tolist()
            rows = batch.run_experts_by_token(got.x, got.ids, got.weights)
            assert_close(group.combine(rows, got.handle).x, batch.layer_output())


def test_a_failed_count_is_raised_once_and_keeps_the_ranks_in_step(rank):
    batch = Batch(rank, tokens=(520, 7, 520), hidden=2048)  # All but rank 1 send early.
    ids = torch.full_like(batch.ids, EXPERTS) if rank.index == 2 else batch.ids
    with rank.join(slot_bytes=3 << 20) as group:
        with pytest.raises(expertd.OperationError) as caught:
            group.dispatch(batch.x, ids, EXPERTS)
        assert (caught.value.operation, caught.value.rank) == ("count", 2)
        group.synchronize()
        assert_close(token_layer(group, batch)[1], batch.layer_output())


@pytest.mark.only("cuda")
def test_counts_are_awaited_behind_a_busy_stream(rank):
    for seed in range(3):
        batch = Batch(rank, seed)
        if rank.index == seed:
            torch.cuda._sleep(50_000_000)
        got = rank.group.dispatch(batch.x, batch.ids, EXPERTS)
        assert got.counts == batch.delivered_routing()[2]
        assert_same(got.x, batch.delivered(batch.all_x))


def test_sizes_may_be_any_kind_of_integer(rank):
    """NumPy's are no ints, and the allocator takes nothing else."""

    class Size:
        def __index__(self):
            return RANKS * MAX_TOKENS

    batch = Batch(rank)
    got = rank.group.dispatch(batch.x, batch.ids, EXPERTS, capacity=Size())
    assert_close(rank.group.combine(got.x, got.handle).x, batch.sum_of_copies())


def test_a_known_shape_excuses_no_tensor_from_its_checks(rank):
    group, batch = rank.group, Batch(rank)
    expert_layer(group, batch)
    token_layer(group, batch)
    x, ids = batch.x, batch.ids
    for words, wrong_x, wrong_ids in [
        ("`x`", x.half(), ids),
        ("`x`", x.to("meta"), ids),
        ("`x`", x.t().contiguous().t(), ids),
        ("`ids`", x, ids.double()),
        ("`ids`", x, ids.to("meta")),
        ("`ids`", x, ids.t().contiguous().t()),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            group.dispatch_by_expert(wrong_x, wrong_ids, EXPERTS, MAX_TOKENS)
        with pytest.raises(expertd.ArgumentError, match=words):
            group.dispatch(wrong_x, wrong_ids, EXPERTS)
    padded = torch.cat([x, x + 1], 1)[:, :HIDDEN]
    got = group.dispatch_by_expert(padded, ids.int(), EXPERTS, MAX_TOKENS)
    batch.assert_by_expert(got.x, got.counts)


def test_dispatch_casts_strided_rows_with_int32_ids(rank):
    batch = Batch(rank)
    x = torch.cat([batch.x, batch.x + 1], 1)[:, :HIDDEN]
    got = rank.group.dispatch(x, batch.ids.int(), EXPERTS, cast="fp8", scale_layout="column")
    rows, scales = cast_to_fp8(batch.delivered(batch.all_x))
    assert_same(got.x, rows)
    assert_same(got.scales, scales)
    assert got.scales.stride() == (1, len(rows))
    assert_same(got.ids, batch.delivered_routing()[0].int())

    again = rank.group.redispatch(x, got.handle, cast="fp8_pow2")
    assert_same(again.scales, cast_to_fp8(batch.delivered(batch.all_x), True)[1])


def test_token_combine_applies_the_tokens_weights(rank):
    batch = Batch(rank)
    got = rank.group.dispatch(batch.x, batch.ids, EXPERTS)
    out = rank.group.combine(got.x, got.handle, weights=batch.weights).x
    gains = (batch.weights * (batch.ids >= 0)).sum(1, keepdim=True)
    assert_close(out, (batch.x.float() * gains).cpu())


def test_tally_counts_this_ranks_ids(rank):
    batch = Batch(rank, experts=7)
    tally = rank.group.tally(batch.ids, 7)
    assert_same(tally.token_in_rank, batch.in_rank(rank.index))
    assert tally.rank_counts.tolist() == batch.in_rank(rank.index).sum(0).tolist()
    assert tally.expert_counts.tolist() == [int((batch.ids == e).sum()) for e in range(7)]


def test_two_split_calls_overlap_and_a_third_is_refused(rank):
    group, batches = rank.group, [Batch(rank, seed) for seed in range(2)]
    sent = [group.dispatch_by_expert(b.x, b.ids, EXPERTS, MAX_TOKENS, split=True) for b in batches]
    with pytest.raises(expertd.Error, match="receive half"):
        group.barrier()
    for batch, got in reversed(list(zip(batches, sent, strict=True))):
        for by_position, by_name in [((None, None), {}), ((), {"lane": 0})]:
            with pytest.raises(TypeError, match="only `stream`"):
                got.receive(*by_position, **by_name)
        got.receive()
        rows = batch.run_experts(got.x)
        out = group.combine(rows, got.handle, weights=batch.weights, split=True)
        out.receive(stream=None)
        assert_close(out.x, batch.layer_output())
    with pytest.raises(expertd.Error, match="already"):
        sent[0].receive()
    group.barrier()


@pytest.mark.only("cpu")
def test_two_threads_each_use_a_lane(rank):
    group, batches, outs = rank.group, [Batch(rank, seed) for seed in range(2)], [None, None]

    def work(lane):
        for _ in range(5):
            outs[lane] = token_layer(group, batches[lane], lane=lane)[1]

    threads = [threading.Thread(target=work, args=(lane,)) for lane in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for batch, out in zip(batches, outs, strict=True):
        assert_close(out, batch.layer_output())


def test_window_tensors_carry_a_layer(rank):
    group, batch = rank.group, Batch(rank)
    x = group.empty(batch.x.shape).copy_(batch.x)
    rows = group.empty((RANKS * MAX_TOKENS, HIDDEN))
    got = group.dispatch(x, batch.ids, EXPERTS, weights=batch.weights, out=rows)
    assert got.x is rows and got.counts is None
    rows.copy_(batch.run_experts_by_token(rows, got.ids, got.weights))
    assert_close(group.combine(rows, got.handle).x, batch.layer_output())


def test_the_heap_takes_back_dropped_tensors(rank):
    view = rank.group.empty((3 << 20,), torch.uint8)[5:]
    with pytest.raises(expertd.Error) as full:
        rank.group.empty((3 << 20,), torch.uint8)
    assert full.value.code == "RESOURCE_EXHAUSTED"
    del view
    assert rank.group.empty((3 << 18,), torch.float32).device.type == rank.device.type
    assert rank.group.empty((0, 8)).shape == (0, 8)


def test_the_daemon_placement_stages_ordinary_tensors(rank):
    shape = {"hidden": HIDDEN, "experts": EXPERTS, "topk": TOPK, "max_tokens": MAX_TOKENS}
    staging = expertd.staging_bytes(ranks=RANKS, by_expert=True, **shape)
    slot = expertd.slot_bytes(ranks=RANKS, **shape)
    with rank.join(placement="daemon", slot_bytes=slot, staging_bytes=staging) as group:
        assert group.placement == "daemon"
        batch = Batch(rank)
        assert_close(token_layer(group, batch)[1], batch.layer_output())
        assert_close(expert_layer(group, batch)[1], batch.layer_output())


def test_refusals_name_the_argument_and_change_nothing(rank):
    group, batch = rank.group, Batch(rank)
    x, ids = batch.x, batch.ids
    got = group.dispatch(x, ids, EXPERTS)
    for words, call in [
        ("`x`", lambda: group.dispatch(x.float(), ids, EXPERTS)),
        ("`x`", lambda: group.dispatch(x[1:], ids, EXPERTS)),
        ("`x`", lambda: group.dispatch(x[:, ::2], ids, EXPERTS)),
        ("`x`", lambda: group.dispatch(x[:1].expand_as(x), ids, EXPERTS)),
        ("`x`", lambda: group.dispatch(x.to("meta"), ids, EXPERTS)),
        ("`ids`", lambda: group.dispatch(x, ids.short(), EXPERTS)),
        ("`ids`", lambda: group.dispatch(x, ids[:, ::2], EXPERTS)),
        ("`weights`", lambda: group.dispatch(x, ids, EXPERTS, weights=batch.weights.half())),
        ("`cast`", lambda: group.dispatch(x, ids, EXPERTS, cast="fp4")),
        ("`scale_layout`", lambda: group.dispatch(x, ids, EXPERTS, scale_layout="ue8m0")),
        ("`out`", lambda: group.dispatch(x, ids, EXPERTS, out=x.float())),
        ("`lane`", lambda: group.dispatch(x, ids, EXPERTS, lane=2)),
        ("hidden", lambda: group.dispatch(x[:, :12].contiguous(), ids, EXPERTS)),
        (rf"\b{len(x)}\b.*\b6\b", lambda: group.dispatch_by_expert(x, ids, EXPERTS, 6)),
        ("`x`", lambda: group.combine(got.x[1:], got.handle)),
        ("`biases`", lambda: group.combine(got.x, got.handle, biases=[x[1:]])),
        ("`split`", lambda: group.combine(got.x, got.handle, split=True)),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            call()
    assert_close(group.combine(got.x, got.handle).x, batch.sum_of_copies())
