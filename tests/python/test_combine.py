"""What a caller may change between a dispatch and its combine."""

import pytest
import torch

import expertd
from reference import EXPERTS, HIDDEN, MAX_TOKENS, Batch, assert_close, assert_same

pad = torch.nn.functional.pad

CHANGES = {
    "masked": lambda ids: ids.masked_fill(ids % 3 == 0, -1),
    "reordered": lambda ids: ids.flip(1).int(),
    "repeated": lambda ids: ids[:, [0, 1, 0, 0]],
    "narrower": lambda ids: ids[:, 1:3],
    "shorter": lambda ids: ids[:5],
    "wider": lambda ids: ids[:, [3, 0, 0, 2, 1, 3]],
    "longer": lambda ids: pad(ids, (0, 0, 0, 3), value=-1),
}


def expert_rows(rank, batch):
    got = rank.group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS)
    return batch.run_experts(got.x), got.handle


@pytest.mark.parametrize("change", CHANGES)
def test_a_combine_follows_its_own_ids(rank, change):
    batch = Batch(rank)
    rows, handle = expert_rows(rank, batch)
    if change == "masked":
        rows[[expert % 3 == 0 for expert in batch.local]] = torch.nan
    ids = CHANGES[change](batch.ids).contiguous()
    weights = torch.rand(ids.shape, device=rank.device)
    x = pad(batch.x.float(), (0, 0, 0, len(ids) - len(batch.x)))
    want = (x * ((ids + 1) * weights).sum(1, keepdim=True)).cpu()
    assert_close(rank.group.combine(rows, handle, ids=ids, weights=weights).x, want)

    out = rows.new_full((len(ids), HIDDEN), torch.nan)
    rank.group.combine(rows, handle, ids=ids, weights=weights, out=out, split=True).receive()
    assert_close(out, want)


def test_unchanged_ids_change_no_bit(rank):
    batch = Batch(rank)
    rows, handle = expert_rows(rank, batch)
    rows[0] = torch.inf  # A weight of -0 must not leave these out.
    weights = batch.weights.masked_fill(batch.ids == 0, -0.0)
    want = rank.group.combine(rows, handle, weights=weights).x
    assert want[(batch.ids == 0).any(1)].isnan().all()
    assert_same(rank.group.combine(rows, handle, ids=batch.ids, weights=weights).x, want)


@pytest.mark.parametrize("extra_tokens", [0, 1])
def test_an_id_that_was_not_dispatched_fails_its_rank_alone(rank, extra_tokens):
    batch, group = Batch(rank), rank.group
    rows, handle = expert_rows(rank, batch)
    if rank.index == 1:
        # Token 3 has gone nowhere.
        token, ids = 7 if extra_tokens else 3, pad(batch.ids, (0, 0, 0, extra_tokens), value=-1)
        ids[token, 0] = 5
        with pytest.raises(expertd.OperationError, match=f"token {token} .*not dispatched"):
            group.combine(rows, handle, ids=ids)
            group.synchronize()
    else:
        assert_close(group.combine(rows, handle, weights=batch.weights).x, batch.layer_output())
    assert_close(group.combine(rows, handle, weights=batch.weights).x, batch.layer_output())


def test_unused_rows_may_be_cut_off(rank):
    batch, group = Batch(rank), rank.group
    got = group.dispatch(batch.x, batch.ids, EXPERTS, capacity=100)
    used = len(batch.delivered(batch.all_x))
    assert_close(group.combine(got.x[:used], got.handle).x, batch.sum_of_copies())

    got = group.dispatch_expanded(batch.x, batch.ids, EXPERTS, weights=batch.weights, alignment=64)
    used = int(got.handle.row_ends[-1])
    whole = group.combine(got.x, got.handle, row_weights=got.weights)
    cut = group.combine(got.x[:used], got.handle, row_weights=got.weights[:used])
    assert used < len(got.x)
    assert_same(cut.x, whole.x)
    assert_same(cut.weights, whole.weights)


@pytest.mark.parametrize("in_window", [False, True])
def test_out_may_overlap_x(rank, in_window):
    batch, group = Batch(rank), rank.group
    want = group.dispatch(batch.x, batch.ids, EXPERTS, capacity=48)
    sums, came = group.combine(want.x, want.handle).x, len(batch.delivered(batch.all_x))
    rows = group.empty(want.x.shape) if in_window else torch.empty_like(want.x)
    x = rows[: len(batch.x)].copy_(batch.x)
    got = group.dispatch(x, batch.ids, EXPERTS, out=rows)
    assert_same(rows[:came], want.x[:came])
    assert_same(group.combine(rows, got.handle, out=x).x, sums)


def test_a_tensor_that_requires_gradients_is_refused(rank):
    batch, group = Batch(rank), rank.group
    x, weights = batch.x.clone().requires_grad_(), batch.weights.clone().requires_grad_()
    with torch.no_grad():
        got = group.dispatch(x, batch.ids, EXPERTS, weights=weights)
    for name, call in [
        ("x", lambda: group.dispatch(x, batch.ids, EXPERTS)),
        ("x", lambda: group.redispatch(x, got.handle)),
        ("x", lambda: group.dispatch_by_expert(x, batch.ids, EXPERTS, MAX_TOKENS)),
        ("weights", lambda: group.dispatch_expanded(batch.x, batch.ids, EXPERTS, weights=weights)),
        ("biases", lambda: group.combine(got.x, got.handle, biases=[x])),
    ]:
        with pytest.raises(expertd.ArgumentError, match=f"`{name}` requires gradients"):
            call()
