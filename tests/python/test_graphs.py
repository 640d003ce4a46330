"""Decode in a CUDA graph, where calls change the nodes and edges that the capture would give."""

import ctypes

import pytest
import torch

from layers import decode_dispatch, decode_layer, failing
from ranks import RANKS, environment
from reference import EXPERTS, Batch, assert_close

pytestmark = pytest.mark.only("cuda")


def captured(work):
    """Returns a graph of `work`, the number of its nodes, and the result."""
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
    with torch.cuda.graph(graph):
        result = work()
    raw = ctypes.c_void_p(graph.raw_cuda_graph())
    assert ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(raw, None, ctypes.byref(count)) == 0
    return graph, count.value, result


@pytest.mark.parametrize(("placement", "shrinks"), [("inline", 0), ("inline", 1), ("daemon", 0)])
def test_a_hook_is_fused_unless_work_lies_before_it(rank, placement, shrinks):
    batch, side = Batch(rank), torch.cuda.Stream()
    with environment(EXPERTD_PLACEMENT=placement):
        buffer = rank.new_buffer(enable_shrink=bool(shrinks))
        decode_layer(buffer, batch)
    y = batch.run_experts(decode_dispatch(buffer, batch)[0])
    given = torch.empty_like(batch.x) if rank.index == 0 else None  # vLLM gives one.
    counter = torch.zeros((), device=rank.device)

    def count_beside():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            counter.add_(1)

    def layer(between, hooked=True):
        def receive(hook):
            if hooked:
                between()
                hook()

        rows, counts, handle, _, hook = decode_dispatch(buffer, batch, return_recv_hook=hooked)
        receive(hook)
        out, _, hook = buffer.low_latency_combine(
            y, batch.ids, batch.weights, handle, return_recv_hook=hooked, out=given
        )
        receive(hook)
        if between is count_beside:
            torch.cuda.current_stream().wait_stream(side)
        return rows, counts, out

    plain = captured(lambda: layer(None, hooked=False))[1]
    ways = [lambda: None, lambda: counter.add_(1), count_beside]
    graphs = [captured(lambda way=way: layer(way)) for way in ways]
    assert [nodes - plain for _, nodes, _ in graphs] == [0, 4, 4]
    # All ranks take the same way, and then each takes another one.
    for turn in [*range(RANKS), *range(rank.index, rank.index + RANKS)]:
        graph, _, (rows, counts, out) = graphs[turn % len(graphs)]
        for tensor in (rows, counts, out):
            tensor.zero_()
        graph.replay()
        batch.assert_by_expert(rows, counts)
        assert_close(out, batch.layer_output())

    rank.gather(None)
    batch.ids[0, 0] = EXPERTS
    graph, _, (_, _, out) = graphs[0]
    with failing(buffer, "id"):
        graph.replay()
    assert out.isnan().all()
    rank.gather(None)
    buffer.destroy()


def count_early_edges(graph):
    """How many nodes may start once all blocks of the kernel before them have."""
    get = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2
    raw, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    assert get(raw, None, None, None, ctypes.byref(count)) == 0
    origins, ends, data = ((ctypes.c_uint64 * count.value)() for _ in range(3))
    assert get(raw, origins, ends, data, ctypes.byref(count)) == 0
    launch_order_port = 2
    return sum(edge & 0xFF == launch_order_port for edge in data)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_doorbell_kernel_starts_beside_the_kernel_that_writes_its_rows(rank, hooked):
    batch = Batch(rank)
    with environment(EXPERTD_PLACEMENT="daemon"):
        buffer = rank.new_buffer()
        decode_layer(buffer, batch)
    y = batch.run_experts(decode_dispatch(buffer, batch)[0])

    def slow_writer(tensor):
        """Clears the tensor, and restores it by one kernel that reads 128 MiB first."""
        terms = tensor.new_zeros(((128 << 20) // tensor.nbytes, *tensor.shape))
        terms[-1] = tensor
        return lambda: (tensor.zero_(), torch.sum(terms, 0, out=tensor))

    write_x, write_y = slow_writer(batch.x), slow_writer(y)

    def dispatch():
        rows, counts, handle, _, hook = decode_dispatch(buffer, batch, return_recv_hook=hooked)
        if hooked:
            hook()
        return rows, counts, handle

    def layer():
        write_x()
        rows, counts, handle = dispatch()
        write_y()
        out = buffer.low_latency_combine(y, batch.ids, batch.weights, handle)[0]
        dispatch()  # This one follows a doorbell kernel.
        return rows, counts, out

    graph, _, (rows, counts, out) = captured(layer)
    assert count_early_edges(graph) == 2
    for _ in range(5):
        for tensor in (rows, counts, out):
            tensor.zero_()
        graph.replay()
        batch.assert_by_expert(rows, counts)
        assert_close(out, batch.layer_output())
