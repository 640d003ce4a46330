"""An argument of the wrong type or size raises ArgumentError by its name, and changes nothing."""

import pytest
import torch

import deep_ep
import expertd
from layers import decode_dispatch, decode_layer, dispatch, layout_of, prefill_layer, token_layer
from ranks import RANKS
from reference import EXPERTS, HIDDEN, MAX_TOKENS, TOPK, Batch, assert_close

NO_COUNTS = 1 << 31, 1 << 70, -(1 << 40), float(MAX_TOKENS), "8", [8]
NO_TENSORS = [[1.0]], "rows", 7, torch.zeros(3, 3).numpy()
NO_CHOICES = "nonsense", 3, b"row"


def assert_named(call, good, **wrong):
    """Gives `call` the arguments `good`, with one of the `wrong` values at a time."""
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(expertd.ArgumentError, match=rf"`{name}`"):
                call(**good | {name: value})


def test_a_groups_operations(rank):
    group, batch = rank.group, Batch(rank)
    good = {"x": batch.x, "ids": batch.ids, "experts": EXPERTS, "max_tokens": MAX_TOKENS}
    launch = {"lane": (2, -1, "0", 0.0), "sms": NO_COUNTS}
    if rank.device.type == "cuda":
        launch["stream"] = 0, "current"
    shared = launch | {"x": (*NO_TENSORS, None), "ids": (*NO_TENSORS, None), "scales": NO_TENSORS}
    shared |= {"experts": NO_COUNTS, "max_tokens": NO_COUNTS}
    shared |= {"cast": NO_CHOICES, "scale_layout": NO_CHOICES}
    packed = shared | {"weights": NO_TENSORS, "capacity": NO_COUNTS, "alignment": NO_COUNTS}
    assert_named(group.dispatch_by_expert, good, **shared)
    assert_named(group.dispatch, good, **packed, out=NO_TENSORS, tally=NO_TENSORS)
    assert_named(group.dispatch_expanded, good, **packed, padding=NO_CHOICES)

    got = group.dispatch(batch.x, batch.ids, EXPERTS)
    no_handles = None, got, got.handle.memory
    tensors = dict.fromkeys(("x", "weights", "row_weights", "out"), NO_TENSORS)
    back = {"x": got.x, "handle": got.handle}
    assert_named(group.combine, back, **tensors, handle=no_handles, biases=(7, [7]), **launch)
    assert_named(group.redispatch, back | {"x": batch.x}, handle=no_handles, id_type=(int,))
    assert_named(group.tally, {"ids": batch.ids, "experts": EXPERTS}, experts=(*NO_COUNTS, 0))
    assert_named(group.send, {"tensor": batch.x, "peer": 0}, tensor=NO_TENSORS, peer=NO_COUNTS)
    assert_named(group.empty, {"shape": (8,)}, shape=(8, (1.5,), (1 << 70,)), dtype=("int8",))
    assert_named(group.mask, {}, rank=NO_COUNTS)
    assert_named(group.reset, {}, wait=("soon", None, 1e300))
    assert_close(token_layer(group, batch)[1], batch.layer_output())


@pytest.mark.only("cpu")
def test_a_join_and_its_sizes(rank):
    roster = expertd.Roster.over(rank.world)
    sizes = dict.fromkeys(("slot_bytes", "heap_bytes", "pipe_bytes"), (1 << 70, -1, 1e6, "1M"))
    texts = dict.fromkeys(("transport", "rendezvous"), (7, "a\0b"))
    others = {"sms": NO_COUNTS, "pipe_depth": NO_COUNTS, "timeout": ("soon", 1e300)}
    others |= {"placement": NO_CHOICES, "device": ("nowhere", 1.5), "peers": (None, 3)}
    assert_named(expertd.Group, {"peers": roster, "device": "cpu"}, **sizes, **texts, **others)
    shape = {"ranks": RANKS, "hidden": HIDDEN, "experts": EXPERTS, "topk": TOPK, "max_tokens": 8}
    assert_named(expertd.slot_bytes, shape, **dict.fromkeys(shape, NO_COUNTS))


def test_a_buffers_calls(rank):
    buffer, batch, most = rank.buffer, Batch(rank), "num_max_dispatch_tokens_per_rank"
    rows, _, handle, _, _ = decode_dispatch(buffer, batch)
    good = {"x": batch.x, "topk_idx": batch.ids, most: MAX_TOKENS, "num_experts": EXPERTS}
    tensors = dict.fromkeys(("x", "topk_idx"), (*NO_TENSORS, None))
    counts = dict.fromkeys((most, "num_experts"), NO_COUNTS)
    stats = {"cumulative_local_expert_recv_stats": NO_TENSORS}
    assert_named(buffer.low_latency_dispatch, good, **tensors, **counts, **stats)
    good = {"x": rows, "topk_idx": batch.ids, "topk_weights": batch.weights, "handle": handle}
    tensors = dict.fromkeys(("x", "topk_idx", "topk_weights", "out"), (*NO_TENSORS,))
    assert_named(buffer.low_latency_combine, good, **tensors, handle=(None, tuple(handle)))
    for name in ("topk_idx", "topk_weights"):
        assert_named(buffer.low_latency_combine, good, **{name: (None,)})

    good = {"topk_idx": batch.ids, "num_experts": EXPERTS}
    assert_named(buffer.get_dispatch_layout, good, topk_idx=NO_TENSORS, num_experts=NO_COUNTS)
    names = "x", "topk_idx", "topk_weights", "num_tokens_per_rank", "num_tokens_per_expert"
    wrong = dict.fromkeys((*names, "is_token_in_rank"), NO_TENSORS)
    wrong |= {"num_worst_tokens": (1 << 31, 8.0, "8"), "expert_alignment": (8.0, "8")}
    wrong |= {"previous_event": (7,)}
    assert_named(lambda **options: dispatch(buffer, batch, **options), {}, **wrong)
    assert_named(deep_ep.Buffer, {"group": rank.world}, num_nvl_bytes=("1G", 1e9))
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    assert_close(decode_layer(buffer, batch), batch.layer_output())


def test_an_elastic_buffers_calls(rank):
    buffer, batch = rank.elastic, Batch(rank)
    good = {"x": batch.x, "topk_idx": batch.ids, "num_experts": EXPERTS}
    tensors = dict.fromkeys(("x", "topk_idx", "topk_weights"), NO_TENSORS)
    counts = dict.fromkeys(
        ("num_experts", "num_max_tokens_per_rank", "expert_alignment"), NO_COUNTS
    )
    assert_named(buffer.dispatch, good, **tensors, **counts, num_sms=(-1, "8"))
    rows, _, _, handle, _ = buffer.dispatch(**good)
    assert_named(buffer.combine, {"x": rows, "handle": handle}, x=NO_TENSORS, bias=NO_TENSORS)
    assert_close(buffer.combine(rows, handle)[0], batch.sum_of_copies())


def freed(tensor):
    """Like `tensor`, in the second half of a storage that is freed as Megatron frees one."""
    half = torch.stack([tensor, tensor])[1]
    half.untyped_storage().resize_(0)
    return half


def test_a_tensor_whose_storage_is_freed(rank):
    group, buffer, batch = rank.group, rank.buffer, Batch(rank)

    def assert_refused(call, good, *names):
        for name in names:
            with pytest.raises(expertd.ArgumentError, match="storage has been freed"):
                call(**good | {name: freed(good[name])})

    good = {"x": batch.x, "ids": batch.ids, "experts": EXPERTS, "weights": batch.weights}
    assert_refused(group.dispatch, good, "x", "ids", "weights")
    got = group.dispatch(**good)
    assert_refused(group.combine, {"x": got.x, "handle": got.handle}, "x")

    rows, _, handle, _, _ = decode_dispatch(buffer, batch)
    good = {"x": rows, "topk_idx": batch.ids, "topk_weights": batch.weights, "handle": handle}
    assert_refused(buffer.low_latency_combine, good, "x", "topk_weights")

    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    layout = layout_of(buffer, batch.ids)
    good = {"x": batch.x, "topk_idx": batch.ids, "topk_weights": batch.weights}
    assert_refused(buffer.dispatch, good | layout, "x", *layout)
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    assert_close(decode_layer(buffer, batch), batch.layer_output())
