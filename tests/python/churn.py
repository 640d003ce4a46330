"""Calls of the daemon placement on a GPU, while the allocator's memory comes and goes.

    python churn.py [CALLS [SEED]]

Two ranks allocate, free, empty the cache, and capture, replay and drop graphs between their calls.
Every result is checked, and the GPU's free memory must return to where it began, so nothing else
may use the GPU meanwhile. Without MPS a call takes milliseconds.
"""

import collections
import os
import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import deep_ep

RANKS, EXPERTS, TOPK, HIDDEN, MAX_TOKENS = 2, 32, 4, 2048, 384
# CUDA keeps a little of what destroyed graphs have used.
SLACK_BYTES = 8 << 20


class Layer:
    """Inputs whose sums are exact. Expert e multiplies by e % 4 + 1."""

    def __init__(self, buffer, tokens, largest_batch):
        self.buffer, self.largest_batch = buffer, largest_batch
        self.x = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")
        self.ids = torch.empty(tokens, TOPK, dtype=torch.int64, device="cuda")
        self.weights = torch.full((tokens, TOPK), 0.5, device="cuda")
        self.renew()

    def renew(self):
        self.x.random_(-7, 8)
        self.ids.copy_(torch.rand(len(self.x), EXPERTS, device="cuda").topk(TOPK).indices)

    def decode(self, hooked):
        rows, _, handle, _, hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, self.largest_batch, EXPERTS, use_fp8=False, return_recv_hook=hooked
        )
        if hooked:
            hook()
        gains = torch.arange(len(rows), device="cuda").remainder(4).add(1).bfloat16()
        out, _, hook = self.buffer.low_latency_combine(
            rows * gains.view(-1, 1, 1), self.ids, self.weights, handle, return_recv_hook=hooked
        )
        if hooked:
            hook()
        return out

    def prefill(self):
        to_rank, _, to_expert, in_rank, _ = self.buffer.get_dispatch_layout(self.ids, EXPERTS)
        rows, local, weights, _, handle, _ = self.buffer.dispatch(
            self.x,
            num_tokens_per_rank=to_rank,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=to_expert,
            topk_idx=self.ids,
            topk_weights=self.weights,
        )
        gains = ((local % 4 + 1) * weights * (local >= 0)).sum(1, keepdim=True)
        return self.buffer.combine((rows * gains).bfloat16(), handle)[0]

    def check(self, out):
        wanted = self.x * ((self.ids % 4 + 1) * self.weights).sum(1, keepdim=True)
        assert torch.equal(out.float(), wanted)


class Churn:
    def __init__(self, buffer, seed):
        self.buffer = buffer
        self.common, self.own = random.Random(seed), random.Random(f"{seed}/{dist.get_rank()}")
        self.ballast, self.graphs = [], []
        self.done = collections.Counter()

    def new_layer(self, largest_batch):
        return Layer(self.buffer, self.own.randint(1, largest_batch), largest_batch)

    def disturb(self):
        if self.own.random() < 0.5:
            size = int(2 ** self.own.uniform(10, 26))
            self.ballast.append(torch.full((size,), 0x7F, dtype=torch.uint8, device="cuda"))
        while self.ballast and self.own.random() < 0.05 * len(self.ballast):
            self.ballast.pop(self.own.randrange(len(self.ballast)))
        if self.own.random() < 0.04:
            torch.cuda.empty_cache()
            self.done["emptied"] += 1

    def step(self, kind, largest_batch):
        """Makes two calls."""
        self.done[kind] += 1
        if kind == "capture":
            layer, graph = self.new_layer(largest_batch), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                out = layer.decode(self.common.random() < 0.7)
            self.graphs.append((graph, layer, out))
            if len(self.graphs) > 4:
                self.graphs.pop(self.common.randrange(4))
        if kind in ("capture", "replay") and self.graphs:
            graph, layer, out = self.common.choice(self.graphs)
            layer.renew()
            graph.replay()
        else:
            layer = self.new_layer(largest_batch)
            out = layer.prefill() if kind == "prefill" else layer.decode(kind == "hooked")
        layer.check(out)

    def free_bytes(self):
        """What the GPU has free, a second after both ranks have given everything back."""
        self.ballast.clear()
        self.graphs.clear()
        torch.cuda.empty_cache()
        dist.barrier()
        time.sleep(1)
        free = torch.cuda.mem_get_info()[0]
        dist.barrier()
        return free


def work(rank, store, calls, seed):
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    torch.manual_seed(seed + rank)
    deep_ep.Buffer.set_num_sms(16)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, RANKS, EXPERTS)
    buffer = deep_ep.Buffer(dist.group.WORLD, 64 << 20, size, True, explicitly_destroy=True)
    shares = {"fused": 25, "hooked": 35, "prefill": 15, "replay": 24, "capture": 1}
    try:
        # CUDA loads each kernel at its first use. Large batches come later, so that the room
        # which staging would take for them shows as a leak.
        churn = Churn(buffer, seed)
        for kind in shares:
            churn.disturb()
            churn.step(kind, 8)
        Layer(buffer, MAX_TOKENS, MAX_TOKENS).ids.sum()
        before = churn.free_bytes()
        for kind in churn.common.choices(list(shares), list(shares.values()), k=calls // 2):
            churn.disturb()
            churn.step(kind, churn.common.choice([8, 64, MAX_TOKENS]))
        lost = before - churn.free_bytes()
        print(f"rank {rank}: {dict(churn.done)}; {lost >> 20} MiB less are free", flush=True)
        assert lost <= SLACK_BYTES
    finally:
        torch.cuda.synchronize()
    buffer.destroy()
    dist.destroy_process_group()


def main(calls=10_000, seed=0):
    os.environ["EXPERTD_PLACEMENT"] = "daemon"
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"file://{folder}/store", calls, seed
        ranks = torch.multiprocessing.spawn(work, arguments, RANKS, join=False)
        # Joining them all at once would kill one when the other fails, which MPS cannot bear.
        for process in ranks.processes:
            process.join()
        ranks.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
