"""A deep_ep buffer's memory: one window within the caller's bytes, whatever the shapes."""

import pytest

import deep_ep
from deep_ep._sizes import DecodeShape, Slots
from layers import decode_dispatch, decode_layer, prefill_layer
from ranks import RANKS, environment
from reference import Batch, assert_close

hint = deep_ep.Buffer.get_low_latency_rdma_size_hint


def bytes_for_deep_ep(max_tokens, hidden, experts):
    return 4 * experts * max_tokens * (2 * hidden + hidden // 32) + 384


def windows_of(buffer):
    return [group.window_bytes for group in buffer._windows.groups]


def assert_layer(buffer, rank, max_tokens, **shape):
    batch = Batch(rank, max_tokens, (min(max_tokens, 40), 1, 0), **shape)
    for hook in (True, False):
        out = decode_layer(buffer, batch, max_tokens, return_recv_hook=hook)
        assert_close(out, batch.layer_output())


@pytest.mark.parametrize("shrinks", [False, True])
def test_shapes_that_grow_share_one_window(rank, shrinks):
    buffer = rank.new_buffer(0, hint(64, 1024, RANKS, 48), enable_shrink=shrinks)
    for max_tokens, hidden, experts, topk in [
        (2, 1024, 48, 1),
        (17, 256, 48, 2),
        (64, 1024, 48, 8),
        (64, 1024, 48, 16),
        (128, 2048, 12, 4),
        (3, 512, 96, 4),
    ]:
        assert_layer(buffer, rank, max_tokens, hidden=hidden, experts=experts, topk=topk)
    (window,) = windows_of(buffer)
    assert window <= buffer.num_rdma_bytes
    buffer.destroy()


def test_the_daemon_placement_stages_a_batch_that_grows_and_then_prefill(rank):
    with environment(EXPERTD_PLACEMENT="daemon"):
        buffer = rank.new_buffer(16 << 20, hint(40, 512, RANKS, 12))
        for max_tokens in (2, 40):
            assert_layer(buffer, rank, max_tokens)
        assert len(windows_of(buffer)) == 1
        batch = Batch(rank, tokens=(1500, 3, 900))
        assert_close(prefill_layer(buffer, batch), batch.layer_output())
    taken = [group.window_bytes - group.staging_bytes for group in buffer._windows.groups]
    assert len(taken) == 2 and sum(taken) <= buffer.num_nvl_bytes + buffer.num_rdma_bytes
    buffer.destroy()


@pytest.mark.parametrize(
    ("experts", "shrinks"), [(RANKS, False), (4 * RANKS, False), (RANKS, True)]
)
def test_the_bytes_that_deep_ep_needs_are_enough(rank, experts, shrinks):
    size = bytes_for_deep_ep(128, 2048, experts)
    buffer = rank.new_buffer(0, size, enable_shrink=shrinks)
    assert_layer(buffer, rank, 128, hidden=2048, experts=experts, topk=3)
    (window,) = windows_of(buffer)
    assert window <= size + (shrinks << 21)
    with pytest.raises(ValueError, match=f"`num_rdma_bytes` is {size}.* 256 "):
        decode_dispatch(buffer, Batch(rank, hidden=2048, experts=experts, topk=3), 256)
    buffer.destroy()


@pytest.mark.parametrize(
    ("first", "shrinks"), [("prefill", False), ("decode", False), ("decode", True)]
)
def test_prefill_and_decode_stay_within_both_bounds(rank, first, shrinks):
    buffer = rank.new_buffer(5 << 20, hint(64, 512, RANKS, 12), enable_shrink=shrinks)
    for step in range(first == "decode", 5):
        if step % 2:
            assert_layer(buffer, rank, 4**step)
        else:
            batch = Batch(rank, step, (100 * step, 3, 50), hidden=256 << step // 2)
            assert_close(prefill_layer(buffer, batch), batch.layer_output())
    windows = windows_of(buffer)
    assert len(windows) == 1 + shrinks
    assert sum(windows) <= buffer.num_nvl_bytes + buffer.num_rdma_bytes
    buffer.destroy()


@pytest.mark.only("cpu")
def test_an_elastic_buffer_stays_within_num_bytes(rank):
    for buffer in (rank.elastic, rank.new_elastic(num_bytes=6 << 20)):
        assert buffer._joined.window_bytes <= buffer.num_bytes


@pytest.mark.parametrize("ranks", [2, 8, 16, 64])
def test_the_hint_holds_its_shape_in_one_round(ranks):
    for hidden, experts, max_tokens in [(7168, 256, 128), (2048, 64, 1), (256, 1024, 333)]:
        size = hint(max_tokens, hidden, ranks, experts)
        shape = DecodeShape(ranks, hidden, experts, 11, max_tokens)
        assert shape.slot() <= Slots(ranks, True).within(size)
        assert shape._replace(topk=32).slot() <= Slots(ranks, False).within(size)
        assert shape._replace(max_tokens=1).hinted_by(size).max_tokens >= max_tokens
