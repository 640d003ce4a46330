"""Masks, resets and replacements through expertd.Group."""

import pytest
import torch

import expertd
from layers import expert_layer
from programs import eventually
from ranks import RANKS
from reference import EXPERTS, MAX_TOKENS, TOPK, Batch, assert_close, assert_same

cpu_only = pytest.mark.only("cpu")


def assert_layer(group, batch, *lost):
    """Both layouts give the reference without `lost`, and say so."""
    rest, missing = batch.without(*lost), [int(peer in lost) for peer in range(RANKS)]
    got = group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS)
    rest.assert_by_expert(got.x, got.counts)
    out = group.combine(batch.run_experts(got.x), got.handle, weights=batch.weights)
    assert_close(out.x, rest.layer_output())
    assert got.missing.tolist() == out.missing.tolist() == missing

    got = group.dispatch(batch.x, batch.ids, EXPERTS, max_tokens=MAX_TOKENS)
    again = group.redispatch(batch.x, got.handle)
    rows = rest.delivered(rest.all_x)
    for result in (got, again):
        assert_same(result.x[: len(rows)], rows)
        assert result.missing.tolist() == missing
    assert (got.ids[len(rows) :] == -1).all()
    assert_close(group.combine(got.x, got.handle).x, rest.sum_of_copies())

    bounds = {"max_tokens": MAX_TOKENS, "capacity": RANKS * MAX_TOKENS * TOPK}
    got = group.dispatch_expanded(batch.x, batch.ids, EXPERTS, **bounds)
    rows = torch.cat([rest.delivered(rest.all_x, expert) for expert in batch.local])
    assert_same(got.x[: len(rows)], rows)
    assert got.missing.tolist() == group.masked().tolist() == missing


def test_results_unpack_as_ever_and_miss_nobody_under_fail(rank):
    batch = Batch(rank)
    got = rank.group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS)
    rows, _, _, handle, _ = got
    out = rank.group.combine(rows, handle)
    assert (rank.group.policy, got.missing, out.missing, len(out)) == ("fail", None, None, 3)
    with pytest.raises(expertd.Error, match="policy fail"):
        rank.group.mask(1)


def test_a_replacement_takes_the_place_of_a_rank_that_left(rank):
    roster, batch = expertd.Roster.over(rank.world), Batch(rank)
    options = {"device": rank.device, "slot_bytes": 1 << 20, "policy": "mask"}
    group = expertd.Group(roster, **options)
    assert_layer(group, batch)
    rank.gather(None)
    if rank.index == 1:
        group.close()
    else:
        assert_layer(group, batch, 1)
        assert group.waiting() == 0
    rank.gather(None)
    if rank.index == 1:
        group = expertd.Group(roster.name, 1, RANKS, **options)
    else:
        assert eventually(lambda: group.waiting() > 0)
        group.reset()
    with group:
        assert_layer(group, batch)
        rank.gather(None)


def test_a_masked_rank_is_told_and_a_reset_readmits_it(rank):
    batch = Batch(rank)
    with rank.join(policy="mask") as group:
        rank.gather(None)  # A rank that is masked before its join returns fails to join.
        if rank.index == 0:
            group.mask(2)
            assert group.masked().tolist() == [0, 0, 1]
        rank.gather(None)
        if rank.index == 2:
            with pytest.raises(expertd.Error) as caught:
                expert_layer(group, batch)
                group.synchronize()
            assert caught.value.code == "ABORTED"
            assert group.masked()[2] == 1
        else:
            assert_layer(group, batch, 2)
        rank.gather(None)
        group.reset(wait=30)
        assert_layer(group, batch)
        rank.gather(None)


@cpu_only
def test_a_reset_mends_a_group_that_timed_out(rank):
    batch = Batch(rank)
    with rank.join(timeout=3) as group:
        stale = group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS, split=True)
        if rank.index != 0:
            with pytest.raises(expertd.OperationError) as caught:
                group.barrier()
            assert (caught.value.rank, caught.value.code) == (0, "DEADLINE_EXCEEDED")
        rank.gather(None)
        group.reset()
        with pytest.raises(expertd.Error, match="reset"):
            stale.receive()
        assert_close(expert_layer(group, batch)[1], batch.layer_output())


@cpu_only
def test_bad_recovery_calls_are_refused(rank):
    batch = Batch(rank)
    with rank.join(policy="mask") as group:
        for words, call in [
            ("`rank`", lambda: group.mask(RANKS)),
            ("`wait`", lambda: group.reset(-1)),
            ("`max_tokens`", lambda: group.dispatch(batch.x, batch.ids, EXPERTS)),
        ]:
            with pytest.raises(expertd.ArgumentError, match=words):
                call()
        assert_layer(group, batch)
        rank.gather(None)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("masked_first", [False, True])
def test_a_graph_outlives_a_mask_and_a_reset(rank, masked_first):
    """The masked rank's replay sends before it learns of the mask, and those rows may count."""
    batch = Batch(rank)
    with rank.join(policy="mask") as group:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got, out = expert_layer(group, batch)
        rank.gather(None)
        group.mask(1)
        for of_masked in (masked_first, not masked_first):
            if of_masked == (rank.index == 1):
                graph.replay()
                torch.cuda.synchronize()
            rank.gather(None)
        if rank.index == 1:
            assert out.isnan().all() and group.masked()[1] == 1
        else:
            assert_close(out, batch.without(1).layer_output())
            assert got.missing.tolist() == [0, int(not masked_first), 0]
            (batch if masked_first else batch.without(1)).assert_by_expert(got.x, got.counts)
        rank.gather(None)
        group.reset(wait=30)
        graph.replay()
        assert_close(out, batch.layer_output())
        assert got.missing.tolist() == [0, 0, 0]
        rank.gather(None)
