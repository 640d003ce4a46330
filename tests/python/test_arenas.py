"""deep_ep's decode results in the window, with $EXPERTD_IN_WINDOW."""

import os

import pytest
import torch

from layers import decode_dispatch, decode_layer, prefill_layer
from programs import eventually
from ranks import environment
from reference import Batch, assert_close, cast_to_fp8


def buffer_in_window(rank, setting="both", fp8=False, placement="daemon"):
    with environment(EXPERTD_IN_WINDOW=setting, EXPERTD_PLACEMENT=placement):
        buffer = rank.new_buffer()
        decode_dispatch(buffer, Batch(rank), use_fp8=fp8)
    return buffer


def in_window(handle, tensor):
    return handle.group._membership.holds(tensor.data_ptr())


def combine(buffer, batch, rows, handle, **options):
    outputs = batch.run_experts(rows)
    return buffer.low_latency_combine(outputs, batch.ids, batch.weights, handle, **options)


@pytest.mark.parametrize("setting", ["none", "dispatch", "both"])
def test_the_setting_decides_what_lies_in_the_window(rank, setting):
    buffer = buffer_in_window(rank, setting)
    for seed, tokens in enumerate([(24, 7, 17), (0, 24, 1), (3, 3, 3)]):
        batch = Batch(rank, seed, tokens)
        rows, counts, handle, _, _ = decode_dispatch(buffer, batch)
        batch.assert_by_expert(rows, counts)
        outputs = buffer.get_next_low_latency_combine_buffer(handle)
        for result in (rows, counts, handle.routing.memory):
            assert in_window(handle, result) == (setting != "none")
        assert in_window(handle, outputs) == (setting == "both")
        outputs.copy_(batch.run_experts(rows))
        batch.assert_by_expert(rows, counts)
        rows.set_()  # As SGLang does with what it has used.
        out, _, _ = buffer.low_latency_combine(
            outputs, batch.ids, batch.weights, handle, zero_copy=True
        )
        assert_close(out, batch.layer_output())
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    buffer.destroy()


def test_two_results_live_and_the_handle_before_them_is_refused(rank):
    buffer, batches = buffer_in_window(rank), [Batch(rank, seed) for seed in range(3)]
    results = [decode_dispatch(buffer, batch) for batch in batches]
    with pytest.raises(ValueError, match="num_max_dispatch_tokens_per_rank"):
        decode_dispatch(buffer, Batch(rank, tokens=(30, 30, 30)))
    for batch, (rows, counts, handle, _, _) in zip(batches[1:], results[1:], strict=True):
        batch.assert_by_expert(rows, counts)
        assert_close(combine(buffer, batch, rows, handle)[0], batch.layer_output())
    rows, _, handle, _, _ = results[0]
    with pytest.raises(ValueError, match="overwritten"):
        combine(buffer, batches[0], rows, handle)
    with pytest.raises(ValueError, match="overwritten"):
        buffer.get_next_low_latency_combine_buffer(handle)
    buffer.destroy()


def test_a_hook_that_has_not_run_keeps_its_arena(rank):
    buffer, (first, second) = buffer_in_window(rank), [Batch(rank, seed) for seed in range(2)]
    rows, _, handle, _, _ = decode_dispatch(buffer, first)
    out, _, hook = combine(buffer, first, rows, handle, return_recv_hook=True)
    for expected in (True, False):
        rows, counts, handle, _, _ = decode_dispatch(buffer, second)
        assert in_window(handle, rows) == expected
    hook()
    second.assert_by_expert(rows, counts)
    assert_close(out, first.layer_output())
    rows, _, handle, _, _ = decode_dispatch(buffer, second)
    assert in_window(handle, rows)
    buffer.destroy()


def test_an_arena_is_sized_for_the_first_format_and_destroy_frees_it(rank):
    buffer, batch = buffer_in_window(rank, "dispatch", fp8=True), Batch(rank)
    with torch.inference_mode():
        (rows, scales), counts, handle, _, _ = decode_dispatch(buffer, batch, use_fp8=True)
    assert in_window(handle, rows) and in_window(handle, scales)
    batch.assert_by_expert(rows, counts, lambda x: cast_to_fp8(x)[0])
    batch.assert_by_expert(scales, counts, lambda x: cast_to_fp8(x)[1])
    rows, counts, handle, _, _ = decode_dispatch(buffer, batch)
    assert not in_window(handle, rows)
    assert_close(combine(buffer, batch, rows, handle)[0], batch.layer_output())
    folder = os.path.dirname(buffer._windows._roster.daemon.socket)
    del rows, scales, counts, handle
    buffer.destroy()
    assert eventually(lambda: not os.path.exists(folder))


@pytest.mark.only("cuda")
def test_the_arenas_may_be_made_in_a_capture(rank):
    with environment(EXPERTD_IN_WINDOW="both"):
        buffer, batch, graph = rank.new_buffer(), Batch(rank), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = decode_layer(buffer, batch)
    for seed in range(1, 4):
        batch.load(Batch(rank, seed))
        graph.replay()
        assert_close(out, batch.layer_output())
        assert_close(decode_layer(buffer, batch, return_recv_hook=True), batch.layer_output())
    buffer.destroy()


@pytest.mark.only("cpu")
def test_an_unknown_setting_is_refused(rank):
    with environment(EXPERTD_IN_WINDOW="1"), pytest.raises(ValueError, match="EXPERTD_IN_WINDOW"):
        rank.new_buffer()
