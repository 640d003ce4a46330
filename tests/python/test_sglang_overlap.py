"""SGLang's own `deepep` dispatcher and single-batch overlap, beside a product that signals."""

import contextlib
import importlib
from types import SimpleNamespace
from unittest import mock

import torch

from products import Product
from ranks import RANKS
from reference import Batch
from sglang_rig import Server

ALL = range(RANKS)


class OverlappingServer(Server):
    def use_overlap(self, blackwell, hook):
        self.use("deepep", hook)
        self.sbo = importlib.import_module("sglang.srt.batch_overlap.single_batch_overlap")
        self.sbo.is_sbo_enabled = lambda: True
        self.sbo.is_blackwell = self.deepep.is_blackwell = lambda: blackwell
        runners = self.utils.MoeRunnerBackend
        self.runner = runners.FLASHINFER_CUTEDSL if blackwell else runners.DEEP_GEMM
        self.blackwell = blackwell
        if self.rank.device.type == "cuda":
            self.stream = torch.cuda.Stream()
            return
        self.stream = mock.Mock()
        torch.cuda.get_device_properties.return_value = SimpleNamespace(multi_processor_count=132)
        mock.patch.multiple(torch.cuda, Event=mock.Mock, stream=contextlib.nullcontext).start()

    def layer(self, batch, seed):
        """What DeepseekV2MoE's hooks and the runner of the experts do."""
        chosen = SimpleNamespace(topk_ids=batch.ids.int(), topk_weights=batch.weights)
        got = self.dispatcher.dispatch(batch.x, chosen)
        combine, down, meta = self.sbo.compute_overlap_args(got, self.stream, self.runner)
        assert combine.overlap
        self.dispatcher.set_overlap_args(combine, meta)
        # FlashInfer's signals reach its number of SMs. DeepGEMM returns its own two numbers.
        block_m, value = (None, down.num_sms) if self.blackwell else (64, 28)
        if not self.blackwell:
            meta.update(block_m=block_m, threshold=value)
        rows = got.hidden_states, got.masked_m, batch.local[0]
        product = Product(*rows, block_m, down.signal, value)
        down.start_event.record()
        product.start(seed)
        out = self.dispatcher.combine((product.out, got.topk_ids, got.topk_weights))
        self.dispatcher.clear_overlap_args()
        product.join()
        return out

    def forward_eagerly(self, seed):
        batch = Batch(self.rank, seed)
        self.check(batch, self.layer(batch, seed))

    def forward_in_a_graph(self):
        batch, graph = Batch(self.rank), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outs = [self.layer(batch, seed) for seed in range(2)]
        for seed in range(1, 4):
            batch.load(Batch(self.rank, seed))
            graph.replay()
            for out in outs:
                self.check(batch, out)


def test_deepep_overlaps_its_combine_with_the_down_product(crew, device):
    port = crew.new_store()
    for rank in ALL:
        crew.start(rank, OverlappingServer, device, port, ALL)
    for blackwell in (False, True):
        for hook in (True, False):
            crew.call(ALL, "use_overlap", blackwell, hook)
            for seed in range(2):
                crew.call(ALL, "forward_eagerly", seed)
            if device == "cuda":
                crew.call(ALL, "forward_in_a_graph")
