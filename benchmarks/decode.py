"""Decode through `deep_ep.Buffer`'s low-latency calls."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
from batch import Batch
from case import Case, Results
from timing import Step, added_time, eager_time, graph_time, line_up, over_ranks

MIB = 1 << 20
# Together the ranks read this much, which is over twice a Hopper GPU's L2 cache.
FLUSH_BYTES = 128 * MIB
# About half a millisecond.
LATE_CYCLES = 1_000_000


class Decoder:
    """A low-latency Buffer, and the calls that a server makes on it."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.before_hook: Step = lambda: None
        self.capacity = max(128, *case.tokens)
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
            self.capacity, case.hidden, case.ranks, case.experts
        )
        deep_ep.Buffer.set_num_sms(case.sms)
        self.buffer = deep_ep.Buffer(
            dist.group.WORLD,
            num_rdma_bytes=size,
            low_latency_mode=True,
            num_qps_per_rank=case.local_experts,
            explicitly_destroy=True,
            enable_shrink=case.enable_shrink,
        )

    def dispatch(self, batch: Batch, hooked: bool = False, fp8: bool = True) -> tuple[Any, ...]:
        """Returns the rows, their counts and the handle."""
        rows, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            batch.x,
            batch.ids,
            self.capacity,
            self.case.experts,
            use_fp8=fp8,
            return_recv_hook=hooked,
        )
        if hook is not None:
            self.before_hook()
            hook()
        return rows, counts, handle

    def combine(self, batch: Batch, y: Tensor, handle: Any, hooked: bool = False) -> Tensor:
        zero_copy = self.case.zero_copy
        if zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(handle)
        out, _, hook = self.buffer.low_latency_combine(
            y, batch.ids, batch.weights, handle, zero_copy=zero_copy, return_recv_hook=hooked
        )
        if hook is not None:
            self.before_hook()
            hook()
        return out

    def new_outputs(self) -> Tensor:
        shape = (self.case.local_experts, self.case.ranks * self.capacity, self.case.hidden)
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    def check(self, batch: Batch, hooked: bool) -> Tensor:
        """Checks a round trip, and returns the experts' outputs."""
        (rows, scales), _, handle = self.dispatch(batch, hooked)
        local = self.case.local_experts
        gains = torch.arange(local, device="cuda") + dist.get_rank() * local + 1
        factors = (scales * gains[:, None, None]).repeat_interleave(128, 2)
        y = self.new_outputs().copy_(rows.float() * factors[..., : self.case.hidden])
        if self.case.zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
        batch.check(self.combine(batch, y, handle, hooked), 0.05)
        return y


@contextmanager
def open_decoder(case: Case) -> Iterator[Decoder]:
    decoder = Decoder(case)
    yield decoder
    line_up()
    decoder.buffer.destroy()


def decode(case: Case) -> Results:
    with open_decoder(case) as decoder:
        for tokens in case.tokens:
            yield {"tokens": tokens, **time_calls(decoder, Batch.make(case, tokens))}


def time_calls(decoder: Decoder, batch: Batch) -> dict[str, float]:
    decoder.check(batch, hooked=False)
    y = decoder.check(batch, hooked=True)
    ballast = torch.ones(FLUSH_BYTES // 4 // decoder.case.ranks, device="cuda")

    def come_late() -> None:
        torch.cuda._sleep(LATE_CYCLES if dist.get_rank() == 0 else 0)  # type: ignore[no-untyped-call]

    def pair(hooked: bool, after_each: Step = lambda: None) -> None:
        handle = decoder.dispatch(batch, hooked)[2]
        after_each()
        decoder.combine(batch, y, handle, hooked)
        after_each()

    def added_to(work: Step, samples: int) -> float:
        return added_time(lambda: pair(True, work), lambda: (work(), work()), samples)

    def apart() -> float:
        work = partial(ballast[:1].add_, 0)
        at_once, decoder.before_hook = decoder.before_hook, work
        added = added_time(lambda: pair(True), lambda: (work(), work()), samples=21)
        decoder.before_hook = at_once
        return added

    return {
        **graph_time(lambda: pair(True)).named("hooked"),
        "hooked_apart": apart(),
        "hooked_cold": added_to(ballast.sum, samples=21),
        "hooked_late": added_to(come_late, samples=9),
        # DeepEP's run has no such case to take turns with.
        **({} if decoder.case.placement else {"hooked_eager": eager_time(lambda: pair(True)).p50}),
        **graph_time(lambda: pair(False)).named("fused"),
        **graph_time(lambda: decoder.dispatch(batch)).named("fused_dispatch"),
    }


def memory(case: Case) -> Results:
    before = used_memory(case)
    with open_decoder(case) as decoder:
        batch, y = Batch.make(case, decoder.capacity), decoder.new_outputs()
        for _ in range(2):  # Successive calls may take turns with two sets of buffers.
            decoder.combine(batch, y, decoder.dispatch(batch)[2])
        del batch, y
        yield {"tokens": decoder.capacity, "mib": over_ranks(used_memory(case) - before, max)}


def used_memory(case: Case) -> float:
    """MiB in use by all processes on this rank's GPU, for each rank that is on it."""
    line_up()
    torch.cuda.empty_cache()
    time.sleep(1)  # An engine may keep what it has shared for so long.
    line_up()
    free, total = torch.cuda.mem_get_info()
    line_up()
    sharers = range(torch.cuda.current_device(), case.ranks, torch.cuda.device_count())
    return (total - free) / MIB / len(sharers)


def layer(case: Case) -> Results:
    hidden, inner, local = case.hidden, case.intermediate, case.local_experts
    up, down = (
        torch.empty(local, n, m, dtype=torch.bfloat16, device="cuda").normal_(std=n**-0.5)
        for n, m in ((hidden, 2 * inner), (inner, hidden))
    )
    with open_decoder(case) as decoder:
        for tokens in case.tokens:
            yield {"tokens": tokens, **time_layer(decoder, Batch.make(case, tokens), up, down)}


def time_layer(decoder: Decoder, batch: Batch, up: Tensor, down: Tensor) -> dict[str, float]:
    received, counts, _ = decoder.dispatch(batch, fp8=False)
    # The routing is the same in every replay, so the busiest expert's rows bound the products.
    rows = max(1, int(counts.max()))
    y = decoder.new_outputs()

    def products(x: Tensor) -> Tensor:
        gate, linear = torch.bmm(x[:, :rows], up).chunk(2, dim=2)
        torch.bmm(torch.nn.functional.silu(gate) * linear, down, out=y[:, :rows])
        return y

    def whole() -> None:
        x, _, handle = decoder.dispatch(batch, fp8=False)
        decoder.combine(batch, products(x), handle)

    return {
        **graph_time(lambda: products(received), 5, 20).named("products"),
        **graph_time(whole, 5, 20).named("layer"),
    }
