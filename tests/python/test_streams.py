"""deep_ep on several streams and in CUDA graphs."""

import os

import pytest
import torch

import deep_ep
from layers import decode_dispatch, decode_layer, dispatch, prefill_layer
from ranks import RANKS
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close, assert_same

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


def dispatch_from(event, buffer, batch, **overrides):
    """As SGLang does."""
    options = {"async_finish": True, "allocate_on_comm_stream": True}
    by_rank, _, by_expert, in_rank, event = buffer.get_dispatch_layout(
        batch.ids, EXPERTS, event, **options
    )
    layout = by_rank, None, in_rank, by_expert, batch.ids, batch.weights
    return buffer.dispatch(
        overrides.pop("x", batch.x), None, *layout, previous_event=event, **options, **overrides
    )


def warm_buffer(rank):
    """One whose stream nobody knows, and whose calls need not wait for a join or for a kernel."""
    buffer, batch = rank.new_buffer(), Batch(rank)
    dispatch(buffer, batch)
    for _ in range(2):
        dispatch_from(buffer.capture(), buffer, batch)
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
    return buffer


def test_a_dispatch_from_an_event_overlaps_with_later_work(rank):
    buffer, batch, reader = warm_buffer(rank), Batch(rank), torch.cuda.Stream()
    event = buffer.capture()
    torch.cuda._sleep(2_000_000_000)
    rows, *_, event = dispatch_from(event, buffer, batch)
    with torch.cuda.stream(reader):
        event.current_stream_wait()
    reader.synchronize()
    assert not torch.cuda.current_stream().query()
    assert_same(rows, batch.delivered(batch.all_x))
    buffer.destroy()


@pytest.mark.parametrize("from_event", [False, True])
@pytest.mark.parametrize("busy", [False, True])
def test_the_tensors_of_a_small_dispatch_may_be_dropped_at_once(rank, from_event, busy):
    buffer, caller, reader = warm_buffer(rank), torch.cuda.current_stream(), torch.cuda.Stream()
    for seed in range(8):
        batch = Batch(rank, seed)
        x, event = batch.x.clone(), buffer.capture()
        if busy:
            torch.cuda._sleep(5_000_000)
        if from_event:
            rows, *others, event = dispatch_from(event, buffer, batch, x=x)
        else:
            rows, *others, event = dispatch(buffer, batch, x=x, async_finish=True)
        assert torch.cuda.current_stream() == caller
        del x, others
        canaries = [torch.full_like(like, 7) for like in (batch.x, batch.ids, batch.weights) * 2]
        with torch.cuda.stream(reader if seed % 2 else caller):
            event.current_stream_wait()
            assert_same(rows, batch.delivered(batch.all_x))
        assert all((canary == 7).all() for canary in canaries)
    buffer.destroy()


def test_a_small_dispatch_follows_the_callers_work_on_the_comm_stream(rank):
    buffer, batch = warm_buffer(rank), Batch(rank)
    x = torch.zeros_like(batch.x)
    torch.cuda.synchronize()
    by_rank, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(batch.ids, EXPERTS)
    with torch.cuda.stream(buffer.get_comm_stream()):
        torch.cuda._sleep(50_000_000)
        x.copy_(batch.x)
    layout = by_rank, None, in_rank, by_expert, batch.ids
    rows, *_, event = buffer.dispatch(x, None, *layout, async_finish=True)
    event.current_stream_wait()
    assert_same(rows, batch.delivered(batch.all_x))
    buffer.destroy()


def test_a_refused_call_leaves_the_current_stream_as_it_was(rank):
    buffer, batch = rank.buffer, Batch(rank)
    dispatch(buffer, batch)
    with torch.cuda.stream(caller := torch.cuda.Stream()):
        with pytest.raises(ValueError, match="topk_idx"):
            buffer.get_dispatch_layout(batch.ids.float(), EXPERTS, buffer.capture(), True, True)
        assert torch.cuda.current_stream() == caller


def test_a_wait_outlasts_its_event(rank):
    number, reader = torch.zeros(1, device="cuda"), torch.cuda.Stream()
    number.clone().fill_(0)
    torch.cuda.synchronize()
    torch.cuda._sleep(500_000_000)
    number.fill_(1)
    kept, event = deep_ep.EventHandle().cuda_event, deep_ep.EventHandle()
    with torch.cuda.stream(reader):
        event.current_stream_wait()
    del event
    later = [deep_ep.EventHandle(torch.cuda.Stream(priority=-2)) for _ in range(2)]
    assert not any(event.cuda_event is kept for event in later)
    with torch.cuda.stream(reader):
        assert number.item() == 1


@pytest.mark.skipif(
    os.environ.get("EXPERTD_TEST_PLACEMENT") == "daemon",
    reason="an engine's kernels are not in the worker's green context",
)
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
