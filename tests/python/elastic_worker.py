"""A worker for a Crew, which calls nixl_ep in the order in which vLLM does."""

import os
import signal
import threading
import types
import warnings
from unittest import mock

import torch

import expertd
import nixl_ep
from crew import store_at
from ranks import RANKS
from reference import EXPERTS, HIDDEN, MAX_TOKENS, Batch, assert_close


class Worker:
    """On a GPU its layer is one graph, captured once, and no later step calls the Buffer."""

    def __init__(self, rank, device, port, host=None, experts=EXPERTS, timeout_ms=None):
        if host is not None:
            expertd._daemon.PRIVATE_PARENT = host
        self.rank = types.SimpleNamespace(index=rank, device=torch.device(device))
        self.buffer = nixl_ep.Buffer(
            rank=rank, tcp_store_group=store_at(port), timeout_ms=timeout_ms
        )
        size = nixl_ep.Buffer.get_rdma_size_hint(
            num_max_dispatch_tokens_per_rank=MAX_TOKENS,
            hidden=HIDDEN,
            num_ranks=RANKS,
            num_experts=EXPERTS,
        )
        self.buffer.update_memory_buffers(
            num_ranks=RANKS, num_experts_per_rank=experts // RANKS, num_rdma_bytes=size
        )
        self.batch, self.graph, self.out = Batch(self.rank), None, None
        self.staging = None

    def connect(self, ranks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.buffer.connect_ranks(list(ranks))
        return [str(warning.message) for warning in caught]

    def layer(self):
        batch = self.batch
        rows, _, handle, _, hook = self.buffer.dispatch(
            batch.x, batch.ids, MAX_TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True
        )
        hook()
        out = torch.empty_like(batch.x)
        self.buffer.combine(batch.run_experts(rows), batch.ids, batch.weights, handle, out=out)
        return out

    def step(self, seed, *absent):
        """Checks a layer's output against the reference without those ranks, and the mask."""
        self.batch.load(Batch(self.rank, seed))
        if self.graph is None:
            self.out = self.layer()
        else:
            self.graph.replay()
        assert_close(self.out, self.batch.without(*absent).layer_output())
        assert self.mask() == [int(rank in absent) for rank in range(RANKS)]
        if self.graph is None and self.rank.device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.out = self.layer()

    def mask(self):
        status = torch.zeros(RANKS, dtype=torch.int32, device=self.rank.device)
        self.buffer.query_mask_buffer(status)
        return status.tolist()

    def set_masks(self, ranks, mask):
        for rank in ranks:
            self.buffer.update_mask_buffer(rank, mask=mask)

    def warm_up_alone(self, size, steps=2):
        peers = [rank for rank in range(size) if rank != self.rank.index]
        self.set_masks(peers, True)
        for seed in range(steps):
            self.step(seed, *(rank for rank in range(RANKS) if rank != self.rank.index))
        self.set_masks(peers, False)

    def stage(self, ranks, port):
        """vLLM connects in a thread, over a new store, and serves meanwhile."""
        self.buffer.set_tcp_store_group(store_at(port))
        options = {"remote_ranks": list(ranks), "activate": False}
        self.staging = threading.Thread(target=self.buffer.connect_ranks, kwargs=options)
        self.staging.start()

    def commit(self, ranks):
        self.staging.join()
        self.set_masks(ranks, False)

    def recover(self, *dead):
        self.buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        self.buffer.clean_mask_buffer()
        self.set_masks(dead, True)
        if dead:
            self.buffer.disconnect_ranks(list(dead))

    def do(self, method, *arguments, **options):
        return getattr(self.buffer, method)(*arguments, **options)

    def patch(self, target, value):
        mock.patch(target, value).start()

    def die_in(self, target):
        """The process is killed when it calls `target`."""
        self.patch(target, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))

    def layout(self):
        group = self.buffer._members.group
        return group.nodes, group.local_ranks
