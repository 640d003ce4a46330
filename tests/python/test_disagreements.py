"""Ranks that give deep_ep different values of an argument that they must share."""

import pytest
import torch

import deep_ep
import expertd
from layers import decode_dispatch, decode_layer, dispatch, failing, prefill_layer
from ranks import RANKS, environment
from reference import EXPERTS, HIDDEN, MAX_TOKENS, TOPK, Batch, assert_close, assert_same

WORST = RANKS * MAX_TOKENS
HINT_ARGUMENTS = 2 * MAX_TOKENS, HIDDEN, RANKS, EXPERTS


def naming(name, usual, odd):
    """Each rank gives its own value first."""
    on = r" on rank \d.*, and "
    return rf"{name} is ({usual}{on}{odd}|{odd}{on}{usual}) on rank \d"


def batch_of(rank, **shape):
    """Rank 1 alone has the shape."""
    return Batch(rank, **(shape if rank.index == 1 else {}))


def options_of(rank, usual=(), **odd):
    return dict(usual) | (odd if rank.index == 1 else {})


def assert_in_step(buffer, rank, layer):
    for seed in (1, 2):
        batch = Batch(rank, seed)
        assert_close(layer(buffer, batch), batch.layer_output())


@pytest.mark.only("cpu")
def test_constructors_compare_their_arguments_and_settings(rank):
    sizes = {"num_nvl_bytes": 1 << 22, "num_rdma_bytes": 1 << 24, "low_latency_mode": True}
    for name, usual, odd in [
        ("num_nvl_bytes", 1 << 22, 1 << 23),
        ("num_rdma_bytes", 1 << 24, 0),
        ("low_latency_mode", True, False),
        ("enable_shrink", False, True),
    ]:
        with pytest.raises(expertd.ArgumentError, match=naming(f"`{name}`", usual, odd)):
            deep_ep.Buffer(rank.world, **options_of(rank, sizes, **{name: odd}))
    for name, usual, odd in [("EXPERTD_ROUND_ONCE", 0, "1")]:
        with (
            environment(**options_of(rank, **{name: odd})),
            pytest.raises(expertd.ArgumentError, match=naming(name, f"'{usual}'", f"'{odd}'")),
        ):
            rank.new_buffer()
    shape = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "num_topk": TOPK}
    for name, usual, odd in [
        ("num_bytes", None, 1 << 22),
        ("num_max_tokens_per_rank", MAX_TOKENS, 4096),
        ("hidden", HIDDEN, 1024),
        ("allow_multiple_reduction", True, False),
    ]:
        with pytest.raises(expertd.ArgumentError, match=naming(f"`{name}`", usual, odd)):
            deep_ep.ElasticBuffer(rank.world, **options_of(rank, shape, **{name: odd}))
    with pytest.raises(ValueError, match=naming("`num_max_inflight_tensors`", 2, 3)):
        rank.elastic.pp_set_config(4096, 3 if rank.index == 1 else 2)


MOST = "`num_max_dispatch_tokens_per_rank`"
DECODE = [
    (naming(MOST, MAX_TOKENS, 48), {}, {"max_tokens": 48}),
    # More than `num_rdma_bytes` allows, which rank 1 finds out by itself.
    (naming(MOST, MAX_TOKENS, 4096), {}, {"max_tokens": 4096}),
    (naming("hidden size of `x`", HIDDEN, 256), {"hidden": 256}, {}),
    (naming("`num_experts`", EXPERTS, 6), {"experts": 6}, {}),
    (naming("hidden size of `x`", HIDDEN, 32768), {"hidden": 32768}, {}),
    (naming("top-k of `topk_idx`", TOPK, 2), {"topk": 2}, {}),
    (naming("`use_fp8`", False, True), {}, {"use_fp8": True}),
]


@pytest.mark.parametrize(("first", "shrinks"), [(0, False), (1, False), (2, False), (2, True)])
def test_decode_calls_that_differ(rank, first, shrinks):
    """The `first` of them joins the group, and the others find it there."""
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(*HINT_ARGUMENTS)
    buffer = rank.new_buffer(0, hint, enable_shrink=shrinks)
    for words, shape, options in DECODE[first:] + DECODE[:first]:
        with environment(EXPERTD_WATCH="0"), failing(buffer, words):
            decode_dispatch(buffer, batch_of(rank, **shape), **options_of(rank, **options))
        assert_in_step(buffer, rank, decode_layer)
    assert len(buffer._windows.groups) == 1
    buffer.destroy()


def test_prefill_calls_that_differ(rank):
    buffer, batch = rank.new_buffer(), Batch(rank)
    with environment(EXPERTD_WATCH="0"), failing(buffer, "low-latency"):
        (decode_dispatch if rank.index == 1 else dispatch)(buffer, batch)
    fp8 = batch.x.to(torch.float8_e4m3fn), batch.weights
    for words, shape, options in [
        (naming("`num_worst_tokens`", 0, ".*"), {}, {"num_worst_tokens": WORST}),
        (naming("hidden size of `x`", HIDDEN, 256), {"hidden": 256}, {}),
        (naming("`num_experts`", EXPERTS, 6), {"experts": 6}, {}),
        (naming("top-k of `topk_idx`", TOPK, 2), {"topk": 2}, {}),
        (naming("`x`", "one tensor", "a tuple with scales"), {}, {"x": fp8}),
        ("`topk_weights`", {}, {"topk_weights": None}),
        ("`topk_idx`", {}, {"topk_idx": None, "topk_weights": None}),
    ]:
        with failing(buffer, words):
            dispatch(buffer, batch_of(rank, **shape), **options_of(rank, **options))
        assert_in_step(buffer, rank, prefill_layer)

    with failing(buffer, naming("`topk_idx`", f"{TOPK} wide", "2 wide")):
        dispatch(buffer, batch_of(rank, topk=2), num_worst_tokens=WORST)

    results = [dispatch(buffer, batch) for _ in range(2)]
    rows, _, weights, _, handle, _ = results[0]
    with failing(buffer, "`handle`"):
        buffer.combine(rows, results[rank.index == 1][4])
    with failing(buffer, naming("`topk_weights`", "not given", "given")):
        buffer.combine(rows, handle, **options_of(rank, topk_weights=weights))
    assert_in_step(buffer, rank, prefill_layer)
    buffer.destroy()


def test_handles_of_two_buffers_with_the_same_number_of_calls(rank):
    buffers, batch = [rank.new_buffer() for _ in range(2)], Batch(rank)
    with environment(EXPERTD_WATCH="0"):
        results = [dispatch(buffer, batch) for buffer in buffers]
    with failing(buffers[1], "`handle`"):
        buffers[1].combine(results[0][0], results[rank.index == 1][4])
    for buffer in buffers:
        buffer.destroy()


def test_elastic_calls_that_differ(rank):
    def layer(buffer, batch, **options):
        options = {"num_experts": batch.experts, **options}
        x, ids, weights, handle, _ = buffer.dispatch(batch.x, batch.ids, batch.weights, **options)
        return None if options.keys() - {"num_experts"} else combine(batch, x, ids, weights, handle)

    def combine(batch, x, ids, weights, handle):
        return buffer.combine(batch.run_experts_by_token(x, ids, weights), handle)[0]

    with environment(EXPERTD_WATCH="0"):
        buffer = rank.new_elastic()
    for name, usual, odd in [
        ("num_max_tokens_per_rank", MAX_TOKENS, 32),
        ("num_experts", EXPERTS, 2 * EXPERTS),
        ("do_cpu_sync", True, False),
        ("do_expand", False, True),
    ]:
        for syncs in (True, False)[: 1 if name == "do_cpu_sync" else 2]:
            options = options_of(rank, {"do_cpu_sync": syncs}, **{name: odd})
            with failing(buffer, naming(f"`{name}`", usual, odd)):
                layer(buffer, Batch(rank), **options)
            assert_in_step(buffer, rank, layer)
    buffer.destroy()


def test_ranks_may_differ_in_what_concerns_only_their_own_results(rank):
    buffer, batch, step = rank.buffer, Batch(rank), 1 + 3 * rank.index
    want_rows, want_counts = batch.delivered(batch.all_x), batch.delivered_routing()[2]
    aligned = [count + -count % step for count in want_counts]
    config = deep_ep.Config(2 * step)
    assert dispatch(buffer, batch, expert_alignment=step, config=config)[3] == aligned
    rows = dispatch(buffer, batch, num_worst_tokens=WORST + step)[0]
    assert_same(rows[: len(want_rows)], want_rows)
    mode = [{}, {"async_finish": True}, {"return_recv_hook": True}][rank.index]
    assert_close(decode_layer(buffer, batch, **mode), batch.layer_output())

    x, _, _, handle, _ = rank.elastic.dispatch(
        batch.x, batch.ids, num_experts=EXPERTS, expert_alignment=step, do_expand=True
    )
    assert handle.num_recv_tokens_per_expert_list == aligned
    copies = (batch.all_ids[rank.index] >= 0).sum(1, keepdim=True)
    assert_close(rank.elastic.combine(x, handle)[0], batch.x.cpu().float() * copies)
