"""Ranks that differ on an argument or a handle: all get an error, and stay in step."""

import contextlib

import pytest
import torch

import expertd
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close, assert_same

ODD = 1


@contextlib.contextmanager
def fails_and_stays_in_step(rank, group, words):
    with pytest.raises(expertd.OperationError, match=words) as caught:
        yield caught
        group.synchronize()
    batch = Batch(rank, seed=9)
    got = group.dispatch(batch.x, batch.ids, EXPERTS)
    assert_same(got.x, batch.delivered(batch.all_x))


@pytest.mark.parametrize("tokens", [9, 520], ids=["small", "sent early"])
@pytest.mark.parametrize("name", ["dispatch", "dispatch_expanded"])
def test_one_rank_alone_gives_a_capacity(rank, name, tokens):
    batch = Batch(rank, tokens=(tokens, 5, tokens), hidden=2048)
    capacity = 4000 if rank.index == ODD else None
    with rank.join(slot_bytes=3 << 20) as group, fails_and_stays_in_step(rank, group, "`capacity`"):
        getattr(group, name)(batch.x, batch.ids, EXPERTS, capacity=capacity)


def test_ranks_count_for_different_layouts(rank):
    batch, group = Batch(rank), rank.group
    call = group.dispatch_expanded if rank.index == ODD else group.dispatch
    with fails_and_stays_in_step(rank, group, "layout is"):
        call(batch.x, batch.ids, EXPERTS)


@pytest.mark.parametrize("name", ["dispatch", "dispatch_expanded"])
def test_a_rank_is_refused_after_its_count(rank, name):
    batch, call = Batch(rank), getattr(rank.group, name)
    if rank.index != ODD:
        with fails_and_stays_in_step(rank, rank.group, f"count on rank {ODD}"):
            call(batch.x, batch.ids, EXPERTS)
        return
    misaligned = batch.x.new_empty(batch.x.numel() + 1)[1:].view_as(batch.x)
    with pytest.raises(expertd.ArgumentError, match="aligned"):
        call(misaligned, batch.ids, EXPERTS)
    batch = Batch(rank, seed=9)
    assert_same(rank.group.dispatch(batch.x, batch.ids, EXPERTS).x, batch.delivered(batch.all_x))


def test_an_error_has_the_field_both_ranks_and_both_values(rank):
    batch, most = Batch(rank), 32 if rank.index == ODD else 64
    with fails_and_stays_in_step(rank, rank.group, "max_tokens") as caught:
        rank.group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, most)
    error = caught.value
    assert error.disagreement == ("max_tokens", (rank.index, error.rank), (most, 96 - most))


def test_one_rank_alone_sends_no_weights(rank):
    batch = Batch(rank)
    weights = None if rank.index == ODD else batch.weights
    with fails_and_stays_in_step(rank, rank.group, "`weights` is .*not given"):
        rank.group.dispatch(batch.x, batch.ids, EXPERTS, weights=weights)


def test_ranks_differ_on_the_type_of_their_bytes(rank):
    batch = Batch(rank)
    x = batch.x.to(torch.float8_e5m2 if rank.index == ODD else torch.float8_e4m3fn)
    with fails_and_stays_in_step(rank, rank.group, "float8_e5m2 with float32 on rank 1"):
        rank.group.dispatch_by_expert(x, batch.ids, EXPERTS, MAX_TOKENS, scales=batch.weights)


def test_ranks_differ_on_the_order_of_sums(rank):
    batch = Batch(rank)
    got = rank.group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS)
    order = "round_once" if rank.index == ODD else "biases_last"
    with fails_and_stays_in_step(rank, rank.group, "`order` is"):
        rank.group.combine(got.x, got.handle, order=order)


def test_a_handle_serves_another_group_only_if_all_ranks_bring_it(rank):
    batch = Batch(rank)
    with rank.join() as earlier:
        old = earlier.dispatch(batch.x, batch.ids, EXPERTS)
    with rank.join() as group:
        # It has the same sequence number, shape and routing.
        new = group.dispatch(batch.x, batch.ids, EXPERTS)
        assert_close(group.combine(old.x, old.handle).x, batch.sum_of_copies())
        with fails_and_stays_in_step(rank, group, "different groups"):
            group.combine(new.x, (old if rank.index == ODD else new).handle)

        group.reset()
        assert_close(group.combine(new.x, new.handle).x, batch.sum_of_copies())
        newest = group.dispatch(batch.x, batch.ids, EXPERTS)
        with fails_and_stays_in_step(rank, group, "before and after a reset"):
            group.redispatch(batch.x, (new if rank.index == ODD else newest).handle)


def test_a_handle_of_another_rank_or_of_a_smaller_group_fails_on_all(rank):
    batch, group = Batch(rank, tokens=(9, 9, 9)), rank.group
    got = group.dispatch(batch.x, batch.ids, EXPERTS, capacity=27)
    got.handle.memory.copy_(rank.gather(got.handle.memory.cpu())[0])
    with fails_and_stays_in_step(rank, group, "its rank was 0"):
        group.combine(got.x, got.handle)

    got = group.dispatch(batch.x, batch.ids, EXPERTS)
    if rank.index == ODD:
        with expertd.Group(f"{group.name}-alone", 0, 1, device=rank.device) as alone:
            got = alone.dispatch(batch.x, batch.ids, EXPERTS)
    with fails_and_stays_in_step(rank, group, "ranks was 1, not 3"):
        group.combine(got.x, got.handle)


def test_all_ranks_hear_of_a_disagreement_in_the_join(rank):
    with pytest.raises(expertd.ArgumentError, match=f"`heap_bytes`.*rank {ODD} has 4096"):
        rank.join(heap_bytes=4096 if rank.index == ODD else 0)
