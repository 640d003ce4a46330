"""A deep_ep buffer's memory: one window within the caller's bytes, whatever the shapes."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import deep_ep
import expertd
from deep_ep._sizes import WINDOW_ALIGNMENT, DecodeShape, Slots
from layers import decode_dispatch, decode_layer, prefill_layer
from programs import daemon_at
from ranks import RANKS, environment
from reference import Batch, assert_close

hint = deep_ep.Buffer.get_low_latency_rdma_size_hint

# The hidden size, the experts and the top-k of well-known models.
MODELS = [(7168, 256, 8), (4096, 128, 8), (2880, 128, 4), (2048, 512, 10), (1024, 32, 8)]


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
    (window,) = windows_of(buffer)
    assert window <= buffer.num_nvl_bytes + buffer.num_rdma_bytes
    buffer.destroy()


@pytest.mark.parametrize(
    ("experts", "shrinks"), [(RANKS, False), (4 * RANKS, False), (RANKS, True)]
)
def test_the_bytes_that_deep_ep_needs_are_enough(rank, experts, shrinks):
    size = bytes_for_deep_ep(128, 2048, experts)
    buffer = rank.new_buffer(0, size, enable_shrink=shrinks)
    assert_layer(buffer, rank, 128, hidden=2048, experts=experts, topk=3)
    (window,) = windows_of(buffer)
    # A group that masks has no rounds, so it takes one whole batch's slots whatever the bound.
    slot = DecodeShape(RANKS, 2048, experts, 3, 128).slot()
    assert window <= (Slots(RANKS, False).window_for(slot) if shrinks else size)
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


@pytest.mark.parametrize("ranks", [1, 8, 9, 17])
def test_a_window_takes_what_was_reckoned(ranks):
    def window_of(rank, slot):
        with expertd.Group(f"of-{slot}", rank, ranks, device="cpu", slot_bytes=slot) as group:
            return group.window_bytes

    slots = Slots(ranks, False)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor(ranks) as threads:
        socket = f"{folder}/expertd.sock"
        with daemon_at(socket), environment(EXPERTD_SOCKET=socket):
            # The daemon refuses windows that together exceed the machine's memory.
            for size in (ranks * mib << 20 for mib in (2, 3, 11, 35, 90 if ranks < 16 else 45)):
                slot = slots.within(size)
                (window,) = set(threads.map(window_of, range(ranks), [slot] * ranks))
                assert size - 2 * WINDOW_ALIGNMENT < window <= slots.window_for(slot) <= size


def takes_low_latency(ranks, slot, hidden, local_experts, packets, rows):
    """What Geometry::ChoosesLowLatency asks of a slot and its inbox."""
    room = (32 << 10) + min(slot // 16, (1 << 20) >> ((ranks - 1) // 8).bit_length())
    stride = 2 * hidden + -2 * hidden % 128
    return 16 * (16 + local_experts + packets) <= room and 256 + rows * stride <= slot


@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("tokens", [128, 256, 1024])
def test_the_hints_leave_room_for_the_low_latency_protocol(ranks, tokens):
    slots, group = Slots(ranks, False), SimpleNamespace(size=lambda: ranks)
    for hidden, experts, topk in MODELS:
        local, ids = experts // ranks, tokens * topk
        slot = DecodeShape(ranks, hidden, experts, topk, tokens).slot()
        assert slot <= slots.within(hint(tokens, hidden, ranks, experts))
        assert takes_low_latency(ranks, slot, hidden, local, ids, tokens * min(topk, local))
        if local >= 3 * topk:
            assert slot <= slots.within(bytes_for_deep_ep(tokens, hidden, experts))
        elastic = deep_ep.ElasticBuffer.get_buffer_size_hint
        slot = slots.within(elastic(group, tokens, hidden, topk))
        assert takes_low_latency(ranks, slot, hidden, local, 2 * ids, tokens)
        if tokens == 128:
            size = elastic(group, tokens, hidden, topk, allow_multiple_reduction=False)
            assert takes_low_latency(ranks, slots.within(size), hidden, local, 2 * ids, ids)
