"""deep_ep on several streams and in CUDA graphs."""

import pytest
import torch

from layers import decode_dispatch, decode_layer, dispatch, prefill_layer
from ranks import RANKS
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close

pytestmark = pytest.mark.only("cuda")


def capture(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@pytest.mark.parametrize("mode", [{}, {"async_finish": True}, {"return_recv_hook": True}], ids=str)
def test_a_graph_of_three_calls_meets_eager_peers(rank, mode):
    buffer, batch = rank.buffer, Batch(rank)

    def step():
        decode_dispatch(buffer, batch)
        return decode_layer(buffer, batch, **mode)

    graph, out = capture(step)
    for seed in range(1, 5):
        batch.load(Batch(rank, seed))
        if seed % RANKS == rank.index:
            assert_close(step(), batch.layer_output())
        else:
            graph.replay()
            assert_close(out, batch.layer_output())
        assert_close(prefill_layer(buffer, batch), batch.layer_output())


def test_the_first_call_may_fall_in_a_capture(rank):
    buffer, batch = rank.new_buffer(), Batch(rank)
    graph, out = capture(lambda: decode_layer(buffer, batch))
    graph.replay()
    assert_close(out, batch.layer_output())
    buffer.destroy()


@pytest.mark.parametrize("async_finish", [False, True])
def test_prefill_is_captured_with_num_worst_tokens(rank, async_finish):
    buffer, batch = rank.buffer, Batch(rank)

    def step():
        with pytest.raises(ValueError, match="num_worst_tokens"):
            dispatch(buffer, batch)
        options = {"async_finish": async_finish}
        return prefill_layer(buffer, batch, options.copy, num_worst_tokens=RANKS * MAX_TOKENS)

    graph, out = capture(step)
    for seed in range(1, 3):
        batch.load(Batch(rank, seed))
        graph.replay()
        assert_close(out, batch.layer_output())


def test_calls_on_unrelated_streams_run_in_order(rank):
    batches, results = [Batch(rank, seed) for seed in range(2)], []
    torch.cuda.synchronize()
    for index, batch in enumerate(batches):
        with torch.cuda.stream(torch.cuda.Stream()):
            if index == 0 and rank.index == 0:
                torch.cuda._sleep(50_000_000)
            results.append(decode_dispatch(rank.buffer, batch))
    torch.cuda.synchronize()
    for batch, (rows, counts, *_) in zip(batches, results, strict=True):
        batch.assert_by_expert(rows, counts)


def test_a_hook_may_run_on_another_stream(rank):
    buffer, batch, side = rank.buffer, Batch(rank), torch.cuda.Stream()
    rows, _, handle, _, _ = decode_dispatch(buffer, batch)
    outputs = batch.run_experts(rows)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        out, _, hook = buffer.low_latency_combine(
            outputs, batch.ids, batch.weights, handle, return_recv_hook=True
        )
    hook()
    assert_close(out, batch.layer_output())


def test_an_asynchronous_call_runs_on_the_comm_stream(rank):
    batch = Batch(rank)
    decode_layer(rank.buffer, batch, async_finish=True)  # Joining and loading kernels may wait.
    with torch.cuda.stream(rank.buffer.get_comm_stream()):
        torch.cuda._sleep(1_000_000_000)
    rows, counts, _, event, _ = decode_dispatch(rank.buffer, batch, async_finish=True)
    torch.cuda.current_stream().synchronize()
    assert not event.event.cuda_event.query()
    event.current_stream_wait()
    batch.assert_by_expert(rows, counts)


def test_a_green_context_that_cannot_hold_the_grid_is_refused(rank):
    # Under MPS the ranks' contexts may have the same SMs, which must hold all of their grids.
    batch, context = Batch(rank), torch.cuda.GreenContext.create(32)
    arguments = batch.x, batch.ids, EXPERTS, MAX_TOKENS
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        with pytest.raises(ValueError, match=r"64 SMs at once, but .* green context has only"):
            rank.group.dispatch_by_expert(*arguments, sms=64)
        got = rank.group.dispatch_by_expert(*arguments, sms=4)
        out = rank.group.combine(batch.run_experts(got.x), got.handle, weights=batch.weights, sms=4)
        assert_close(out.x, batch.layer_output())
    rank.group.barrier()
    torch.cuda.synchronize()
