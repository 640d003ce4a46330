"""Decode through `deep_ep`."""

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
from batch import Batch
from timing import Results, graph_time, line_up, over_ranks

MIB = 1 << 20


class Decode:
    """The measurements that share a low-latency buffer."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.capacity = max(128, *args.decode_tokens)
        self.local = args.experts // args.ranks
        self.memory_before = self.used_memory()
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
            self.capacity, args.hidden, args.ranks, args.experts
        )
        deep_ep.Buffer.set_num_sms(args.decode_sms)
        self.buffer = deep_ep.Buffer(
            dist.group.WORLD,
            num_rdma_bytes=size,
            low_latency_mode=True,
            num_qps_per_rank=self.local,
            explicitly_destroy=True,
            enable_shrink=args.enable_shrink,
        )

    def used_memory(self) -> float:
        """MiB in use by all processes on this rank's GPU, for each rank that is on it."""
        line_up()
        torch.cuda.empty_cache()
        line_up()
        free, total = torch.cuda.mem_get_info()
        line_up()
        sharers = range(torch.cuda.current_device(), self.args.ranks, torch.cuda.device_count())
        return (total - free) / MIB / len(sharers)

    def dispatch(self, batch: Batch, fp8: bool = True) -> Any:
        return self.buffer.low_latency_dispatch(
            batch.x, batch.ids, self.capacity, self.args.experts, use_fp8=fp8
        )

    def combine(self, batch: Batch, y: Tensor, handle: Any) -> Tensor:
        if self.args.zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(handle)
        return self.buffer.low_latency_combine(
            y, batch.ids, batch.weights, handle, zero_copy=self.args.zero_copy
        )[0]

    def new_outputs(self) -> Tensor:
        shape = (self.local, self.args.ranks * self.capacity, self.args.hidden)
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    def memory(self) -> Results:
        batch = Batch.make(self.args, self.capacity)
        y = self.new_outputs()
        for _ in range(2):  # Successive calls may take turns with two sets of buffers.
            self.combine(batch, y, self.dispatch(batch)[2])
        del batch, y
        taken = self.used_memory() - self.memory_before
        yield {"tokens": self.capacity, "mib": over_ranks(taken, max)}

    def decode(self) -> Results:
        for tokens in self.args.decode_tokens:
            yield {"tokens": tokens, **self.time_calls(Batch.make(self.args, tokens))}

    def time_calls(self, batch: Batch) -> dict[str, float]:
        (rows, scales), _, handle, _, _ = self.dispatch(batch)
        gains = torch.arange(self.local, device="cuda") + dist.get_rank() * self.local + 1
        factors = (scales * gains[:, None, None]).repeat_interleave(128, 2)
        y = self.new_outputs().copy_(rows.float() * factors[..., : self.args.hidden])
        if self.args.zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        batch.check(self.combine(batch, y, handle), 0.05)

        line_up()
        dispatches, combines = [], []
        for _ in range(200):
            started = time.perf_counter()
            handle = self.dispatch(batch)[2]
            between = time.perf_counter()
            self.combine(batch, y, handle)
            combines.append(time.perf_counter() - between)
            dispatches.append(between - started)
        return {
            **graph_time(lambda: self.dispatch(batch)).named("dispatch"),
            **graph_time(lambda: self.combine(batch, y, self.dispatch(batch)[2])).named("both"),
            "host_dispatch": over_ranks(statistics.median(dispatches) * 1e6, max),
            "host_combine": over_ranks(statistics.median(combines) * 1e6, max),
        }

    def layer(self) -> Results:
        hidden, inner = self.args.hidden, self.args.intermediate
        up, down = (
            torch.empty(self.local, n, m, dtype=torch.bfloat16, device="cuda").normal_(std=n**-0.5)
            for n, m in ((hidden, 2 * inner), (inner, hidden))
        )
        for tokens in self.args.decode_tokens:
            yield {"tokens": tokens, **self.time_layer(Batch.make(self.args, tokens), up, down)}

    def time_layer(self, batch: Batch, up: Tensor, down: Tensor) -> dict[str, float]:
        received, counts, *_ = self.dispatch(batch, fp8=False)
        # The routing is the same in every replay, so the busiest expert's rows bound the products.
        rows = max(1, int(counts.max()))
        y = self.new_outputs()

        def products(x: Tensor) -> Tensor:
            gate, linear = torch.bmm(x[:, :rows], up).chunk(2, dim=2)
            torch.bmm(torch.nn.functional.silu(gate) * linear, down, out=y[:, :rows])
            return y

        def whole() -> None:
            x, _, handle, _, _ = self.dispatch(batch, fp8=False)
            self.combine(batch, products(x), handle)

        return {
            **graph_time(lambda: products(received), 5, 20).named("products"),
            **graph_time(whole, 5, 20).named("layer"),
        }
