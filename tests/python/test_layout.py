"""deep_ep's dispatch where the layout tensors are not those of its ids."""

import copy
from contextlib import nullcontext

import pytest
import torch

import expertd
from deep_ep import _by_layout, _layout, _wording
from layers import dispatch, failing, finish, layout_of, prefill_layer
from ranks import RANKS, environment
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close, assert_same, cast_to_fp8

WORST = RANKS * MAX_TOKENS


def drop_tokens(ids, source):
    ids[5:] = -1


def drop_a_column_on_one_rank(ids, source):
    if source == 1:
        ids[:, 0] = -1


def name_other_experts(ids, source):
    ids.copy_(torch.where(ids >= 0, (ids + 5) % EXPERTS, source))


def changed(batch, change):
    other = copy.copy(batch)
    other.all_ids = [ids.clone() for ids in batch.all_ids]
    for source, ids in enumerate(other.all_ids):
        change(ids, source)
    other.ids = other.mine(other.all_ids)
    return other


def assert_dispatched(buffer, got, laid_out, batch, worst=0):
    """Rows and counts are those of `laid_out`, and ids and weights those of `batch`."""
    rows, ids, weights, counts, handle, event = got
    finish(event)
    want_ids = laid_out.delivered(batch.all_ids) - batch.local[0]
    here, came = (want_ids >= 0) & (want_ids < len(batch.local)), len(want_ids)
    assert len(rows) == len(ids) == len(weights) == (worst or came)
    assert_same(rows[:came], laid_out.delivered(batch.all_x))
    assert_same(ids[:came], torch.where(here, want_ids, -1))
    assert_same(weights[:came], torch.where(here, laid_out.delivered(batch.all_weights), 0))
    assert (ids[came:] == -1).all()
    assert counts == ([] if worst else laid_out.delivered_routing()[2])

    out, out_weights, _ = buffer.combine(rows, handle, weights)
    assert_close(out, laid_out.sum_of_copies())
    mine = batch.all_ids[batch.rank]
    sent = laid_out.in_rank(batch.rank).gather(1, batch.owners[mine]) & (mine >= 0)
    assert_same(out_weights, batch.all_weights[batch.rank] * sent)
    assert_same(buffer.dispatch(batch.x, handle)[0][:came], rows[:came])


@pytest.mark.parametrize("change", [drop_tokens, drop_a_column_on_one_rank, name_other_experts])
def test_the_layout_decides_the_rows_and_the_counts(rank, change):
    for tokens in [(24, 7, 17), (0, 9, 0)]:
        batch = Batch(rank, tokens=tokens)
        other = changed(batch, change)
        for laid_out, given in ((other, batch), (batch, other)):
            layout = layout_of(rank.buffer, laid_out.ids)
            for worst, is_async in ((0, False), (0, True), (WORST, True)):
                got = dispatch(
                    rank.buffer, given, **layout, num_worst_tokens=worst, async_finish=is_async
                )
                assert_dispatched(rank.buffer, got, laid_out, given, worst)
    assert_close(prefill_layer(rank.buffer, batch), batch.layer_output())


def test_ids_that_change_in_place_behind_the_layout(rank):
    batch = Batch(rank)
    masked = changed(batch, drop_a_column_on_one_rank)
    with torch.inference_mode():
        ids = batch.ids.clone()
        layout = layout_of(rank.buffer, ids)
        ids.copy_(masked.ids)
        got = dispatch(rank.buffer, masked, **layout, topk_idx=ids)
    assert_dispatched(rank.buffer, got, batch, masked)


def test_a_large_fp8_batch_follows_its_layout(rank):
    """Its rows have been sent by the time that the ranks hear of the difference."""
    batch = Batch(rank, tokens=(600, 3, 40), hidden=4096)
    laid_out = changed(batch, drop_a_column_on_one_rank)
    all_rows, all_scales = zip(*map(cast_to_fp8, batch.all_x), strict=True)
    buffer = rank.new_buffer(48 << 20)
    x, layout = (batch.mine(all_rows), batch.mine(all_scales)), layout_of(buffer, laid_out.ids)
    rows, scales = dispatch(buffer, batch, x=x, **layout)[0]
    assert_same(rows, laid_out.delivered(all_rows))
    assert_same(scales, laid_out.delivered(all_scales))
    buffer.destroy()


def test_the_counts_are_the_sums_of_num_tokens_per_expert(rank):
    batch = Batch(rank)
    layout = layout_of(rank.buffer, batch.ids)
    layout["num_tokens_per_expert"] += rank.index
    counts = dispatch(rank.buffer, batch, **layout)[3]
    assert counts == [count + sum(range(RANKS)) for count in batch.delivered_routing()[2]]


@pytest.mark.parametrize("worst", [0, WORST])
def test_what_is_wrong_in_a_layout_or_its_ids_fails_on_all_ranks(rank, worst):
    with environment(EXPERTD_WATCH="0"):
        buffer, batch = rank.new_buffer(), Batch(rank)
        layout = layout_of(buffer, batch.ids)
        layout["num_tokens_per_rank"] += rank.index == 1
        with failing(buffer, "`num_tokens_per_rank` of rank 1"):
            dispatch(buffer, batch, **layout, num_worst_tokens=worst)
    ids = batch.ids.clone()
    if rank.index == 2:
        ids[3, 1] = EXPERTS
    with failing(buffer, f"token 3 of rank 2.* {EXPERTS};"):
        dispatch(buffer, batch, topk_idx=ids, num_worst_tokens=worst)
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    buffer.destroy()


def test_layout_tensors_of_another_shape_are_refused(rank):
    batch = Batch(rank)
    for name, tensor in layout_of(rank.buffer, batch.ids).items():
        for wrong in (None, tensor.long(), tensor.repeat_interleave(RANKS, -1).view(-1, RANKS)):
            with pytest.raises(expertd.ArgumentError, match=name):
                dispatch(rank.buffer, batch, **{name: wrong})


def test_too_few_worst_tokens_fail_that_rank_and_keep_the_group_in_step(rank):
    with environment(EXPERTD_WATCH="0"):
        buffer, batch = rank.new_buffer(), Batch(rank)
        with failing(buffer, "`num_worst_tokens` is 2") if rank.index == 1 else nullcontext():
            dispatch(buffer, batch, num_worst_tokens=2 if rank.index == 1 else WORST)
    batch = Batch(rank, 1)
    assert_close(prefill_layer(buffer, batch, num_worst_tokens=WORST), batch.layer_output())
    buffer.destroy()


def test_a_token_may_go_to_32_of_many_ranks(device):
    ranks = 40
    in_rank = torch.zeros(3, ranks, dtype=torch.bool, device=device)
    in_rank[0, [0, 39]] = in_rank[1, 8:] = in_rank[2, 7:] = True
    by_expert = torch.zeros(2 * ranks, dtype=torch.int32, device=device)
    ids = torch.tensor([[1, 3], [17, 79], [17, 79]], device=device)
    routes = _by_layout._routes(_layout.Layout(in_rank.sum(0).int(), by_expert, in_rank), ids)
    assert routes[:2, :2].tolist() == [[1, -1], [17, 79]]
    assert [set(row) for row in routes[:, 2:].tolist()] == [
        {-1, 78},
        set(range(18, 78, 2)),
        {_wording.TOO_MANY_RANKS},
    ]


def on_a_stream(rank):
    """A stream to give a call. The CPU ignores it."""
    return torch.cuda.current_stream() if rank.device.type == "cuda" else object()


def test_tallies_that_share_storage_leave_one_another_alone(rank):
    batches = [Batch(rank, tokens=(tokens,) * RANKS) for tokens in (24, 0, 7)]
    wanted = [rank.group.tally(batch.ids, EXPERTS) for batch in batches]
    storages = set()
    for _ in range(2):
        got = [
            rank.group.tally(batches[n % 3].ids, EXPERTS, stream=on_a_stream(rank))
            for n in range(3000)
        ]
        for kind, tally in enumerate(wanted):
            for index, right in enumerate(tally):
                assert (torch.stack([each[index] for each in got[kind::3]]) == right).all()
        storages |= {each.rank_counts.untyped_storage().data_ptr() for each in got}
        got[-1].rank_counts.untyped_storage().resize_(0)  # As Megatron frees tensors.
    assert 2 < len(storages) < 30


@pytest.mark.only("cuda")
def test_a_captured_tally_shares_no_storage_with_eager_ones(rank):
    batch, graph, side = Batch(rank), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        eager = rank.group.tally(batch.ids, EXPERTS, stream=side)
    with torch.cuda.graph(graph, stream=side):
        captured = rank.group.tally(batch.ids, EXPERTS, stream=side)
    graph.replay()
    assert all(map(torch.equal, captured, eager))
    assert len({each[0].untyped_storage().data_ptr() for each in (captured, eager)}) == 2
