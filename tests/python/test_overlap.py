"""`low_latency_combine(overlap=True)`, called as SGLang's single-batch overlap calls it."""

import contextlib
import functools

import pytest
import torch

import expertd
from layers import decode_dispatch, decode_layer, failing, finish
from products import TILES, Product
from ranks import environment
from reference import MAX_TOKENS, Batch, assert_close, assert_same

BLOCK_M = 16
every_form = pytest.mark.parametrize("block_m", [BLOCK_M, None], ids=["comp_signal", "src_signals"])
MODES = [{}, {"async_finish": True}, {"return_recv_hook": True}]


@functools.cache
def second_stream(device):
    return torch.cuda.Stream(device) if device.type == "cuda" else None


class Layer:
    """A layer that has been dispatched, and whose down product is about to start."""

    def __init__(self, buffer, batch, block_m=BLOCK_M):
        self.buffer, self.batch, self.stream = buffer, batch, second_stream(batch.device)
        rows, counts, self.handle, _, _ = decode_dispatch(buffer, batch)
        self.product = product = Product(rows, counts, batch.local[0], block_m)
        self.options = {
            "src_signals": product.signals.view(torch.uint32),
            "src_signal_expect_value": TILES,
        }
        if block_m is not None:
            self.options = {
                "packed_recv_count": counts,
                "comp_signal": product.signals,
                "block_m": block_m,
                "threshold": TILES,
                "num_sms": 3,
            }
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream())

    def combine(self, **options):
        arguments = self.product.out, self.batch.ids, self.batch.weights, self.handle
        return self.buffer.low_latency_combine(*arguments, **options)

    def send(self, **options):
        with contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
            self.out, *self._pending = self.combine(overlap=True, **{**self.options, **options})

    def receive(self):
        finish(*self._pending)
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)
        self.product.join()
        return self.out

    def run(self, seed=0, **mode):
        self.product.start(seed)
        self.send(**mode)
        return self.receive()

    def check(self):
        assert_close(self.out, self.batch.layer_output())
        assert_same(self.out, self.combine()[0])


@every_form
def test_the_sums_have_the_bits_of_a_combine_without_overlap(rank, block_m):
    for seed, tokens in enumerate([(24, 7, 17), (1, 1, 1), (0, 3, 0), (0, 0, 0), (24, 24, 24)]):
        layer = Layer(rank.buffer, Batch(rank, seed, tokens), block_m)
        layer.run(seed, **MODES[(seed + rank.index) % 3])
        layer.check()


@pytest.mark.parametrize("how", ["shrink", "daemon"])
def test_other_kinds_of_buffer(rank, how):
    with environment(**{"EXPERTD_PLACEMENT": "daemon"} if how == "daemon" else {}):
        buffer = rank.new_buffer(enable_shrink=how == "shrink")
        for seed, mode in enumerate(MODES):
            layer = Layer(buffer, Batch(rank, seed))
            layer.run(seed, **mode)
            layer.check()
    rank.gather(None)
    buffer.destroy()


def test_two_micro_batches_take_a_lane_each(rank):
    layers = [Layer(rank.buffer, Batch(rank, seed)) for seed in range(2)]
    for layer in layers:
        layer.product.start()
        layer.send(return_recv_hook=True)
    for layer in layers:
        layer.receive()
    for layer in layers:
        layer.check()


def test_ids_of_another_shape_wait_for_the_signals_too(rank):
    layer = Layer(rank.buffer, Batch(rank))
    batch = layer.batch
    batch.ids, batch.weights = batch.ids[:, :2].contiguous(), batch.weights[:, :2].contiguous()
    if layer.stream is not None:
        layer.stream.wait_stream(torch.cuda.current_stream())
    assert_same(layer.run(return_recv_hook=True), layer.combine()[0])


def test_without_overlap_the_other_arguments_mean_nothing(rank):
    layer = Layer(rank.buffer, Batch(rank))
    layer.product.out = layer.batch.run_experts(layer.product.rows)
    out = layer.combine(overlap=False, src_signals=None, **layer.options)[0]
    assert_close(out, layer.batch.layer_output())


def test_bad_arguments_are_named(rank):
    layer = Layer(rank.buffer, Batch(rank))
    signals, counts = layer.product.signals, layer.product.counts
    for change, words in [
        ({"comp_signal": None}, "either `comp_signal` or `src_signals`"),
        ({"src_signals": signals}, "either `comp_signal` or `src_signals`"),
        ({"comp_signal": signals[1:]}, f"`comp_signal` .* at least {len(signals)} elements"),
        ({"comp_signal": signals.long()}, "`comp_signal` is torch.int64"),
        ({"comp_signal": [0]}, "`comp_signal` is of the type list"),
        ({"packed_recv_count": counts[1:]}, "`packed_recv_count` is"),
        ({"block_m": 0}, "`block_m` is 0"),
        ({"threshold": 0}, "`threshold` is 0"),
        ({"threshold": None}, "`threshold` is None"),
        ({"num_sms": -1}, "`num_sms` is -1"),
        ({"comp_signal": None, "src_signals": signals}, "`src_signal_expect_value` is 0"),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            layer.send(**change)
    layer.run()
    layer.check()


def test_a_group_takes_signals(rank):
    group, batch = rank.group, Batch(rank)
    got = group.dispatch_by_expert(batch.x, batch.ids, batch.experts, MAX_TOKENS)
    product = Product(got.x, got.counts, batch.local[0], BLOCK_M)
    combine = functools.partial(group.combine, product.out, got.handle, weights=batch.weights)
    signals = expertd.Signals(product.signals, TILES, BLOCK_M)
    for bad, words in [
        (product.signals, "an expertd.Signals"),
        (signals._replace(rows=BLOCK_M // 2), "`signals.words` .* at least 36 contiguous"),
        (signals._replace(value=0), "`signals.value` is 0"),
        (signals._replace(sms=1000), "sms` is 1000"),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            combine(signals=bad)
    product.start()
    assert_close(combine(signals=signals).x, batch.layer_output())
    product.join()


def test_a_signal_that_never_comes_is_an_error_that_says_so(rank):
    with environment(EXPERTD_TIMEOUT="5"):
        buffer = rank.new_buffer()
        layer = Layer(buffer, Batch(rank))
    layer.product.start(tiles=TILES - (rank.index == 1))
    own = f"signal \\d+ of its rows has never come, and stands at {TILES - 1}"
    with failing(buffer, own if rank.index == 1 else "timed out: .*rank 1"):
        layer.send()
        layer.receive()
    rank.gather(None)
    buffer.destroy()


@pytest.mark.only("cuda")
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_rows_leave_while_the_products_stream_is_busy(rank, mode):
    Layer(rank.buffer, Batch(rank)).run(**mode)
    layer = Layer(rank.buffer, Batch(rank, 1))
    layer.product.start()
    if rank.index == 0:
        torch.cuda._sleep(3_000_000_000)
    layer.send(**mode)
    if rank.index != 0:
        layer.receive()
        torch.cuda.synchronize()
    rank.gather(None)
    if rank.index == 0:
        assert not torch.cuda.current_stream().query()
        layer.receive()
    layer.check()


@pytest.mark.only("cuda")
def test_the_combine_leaves_sms_to_a_product_that_starts_later(rank):
    # That loads the product, which could not be done beside a kernel that waits for it.
    Layer(rank.buffer, Batch(rank)).run()
    layer = Layer(rank.buffer, Batch(rank, 1))
    layer.send(return_recv_hook=True)
    rank.gather(None)
    assert not layer.stream.query()
    layer.product.start()
    layer.receive()
    layer.check()


@pytest.mark.only("cuda")
@every_form
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_graph_holds_the_product_and_the_combine_side_by_side(rank, block_m, mode):
    buffer, batch = rank.buffer, Batch(rank)
    Layer(buffer, batch, block_m).run(**mode)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers = [Layer(buffer, batch, block_m).run(seed, **mode) for seed in range(2)]
    for seed in range(1, 4):
        batch.load(Batch(rank, seed))
        graph.replay()
        for out in layers:
            assert_same(out, decode_layer(buffer, batch))
