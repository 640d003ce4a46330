"""Measures one MoE layer through the `deep_ep` module that is importable: expertd's or DeepEP's.

  memory   MiB of GPU memory a rank that decode takes, with the engine of a private daemon
  decode   FP8 dispatch, and dispatch with BF16 combine, in a CUDA graph; host time of eager calls
  layer    BF16 dispatch, the experts' matrix products and combine, in a CUDA graph
  prefill  FP8 dispatch with its layout call, and BF16 combine; host time of each

Times are microseconds a call. On the device they are the slowest rank's median. Each result is a
line of JSON. Ranks are dealt round the visible GPUs, and those that share one need MPS.
$EXPERTD_PLACEMENT chooses expertd's placement.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import spawn

import deep_ep

MEASUREMENTS = ("memory", "decode", "layer", "prefill")
ROUNDS = 7
MIB = 1 << 20

Step = Callable[[], object]
Results = Iterator[dict[str, Any]]


def line_up() -> None:
    torch.cuda.synchronize()
    dist.barrier()


def over_ranks(value: float, choose: Callable[[list[float]], float]) -> float:
    values = [0.0] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return round(choose(values), 1)


def device_time(step: Step, calls: int) -> float:
    """Times `calls` steps. As many run first, so that the ranks reach the start together."""

    def sample() -> float:
        marks = []
        line_up()
        for _ in range(2):
            for _ in range(calls):
                step()
            marks.append(torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]
            marks[-1].record()
        marks[1].synchronize()
        return float(marks[0].elapsed_time(marks[1])) * 1000 / calls

    return over_ranks(statistics.median(sample() for _ in range(ROUNDS)), max)


def graph_time(step: Step, calls: int = 20) -> float:
    step()
    line_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            step()
    return round(device_time(graph.replay, 1) / calls, 1)


def idle_host_time(step: Step) -> float:
    """The host's time in a call that may wait for peers: that of the rank that waits least."""
    samples = []
    for _ in range(3 * ROUNDS):
        line_up()
        started = time.perf_counter()
        step()
        samples.append(over_ranks((time.perf_counter() - started) * 1e6, min))
    return statistics.median(samples)


@dataclass
class Batch:
    """One rank's tokens. For the check, expert e multiplies a row by e + 1."""

    x: Tensor
    ids: Tensor
    weights: Tensor

    @classmethod
    def make(cls, args: argparse.Namespace, tokens: int) -> "Batch":
        if args.log is not None:
            ids = args.log[(torch.arange(tokens) + dist.get_rank() * tokens) % len(args.log)]
        elif args.same_experts:
            ids = torch.arange(args.topk).repeat(tokens, 1)
        else:
            ids = torch.rand(tokens, args.experts).topk(args.topk).indices
        x = torch.randn(tokens, args.hidden, dtype=torch.bfloat16, device="cuda")
        return cls(x, ids.cuda(), torch.rand(ids.shape).softmax(1).cuda())

    def check(self, out: Tensor, tolerance: float) -> None:
        expected = self.x * (self.weights * (self.ids + 1)).sum(1, keepdim=True)
        error = float(((out - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error < tolerance:
            raise RuntimeError(f"rank {dist.get_rank()} got back a token that is off by {error}")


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
        return self.buffer.low_latency_combine(y, batch.ids, batch.weights, handle)[0]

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
        blocks = rows.float().unflatten(2, (-1, 128)) * (scales * gains[:, None, None])[..., None]
        y = self.new_outputs().copy_(blocks.flatten(2))
        batch.check(self.combine(batch, y, handle), 0.05)

        line_up()
        dispatches, combines = [], []
        for _ in range(50):
            started = time.perf_counter()
            handle = self.dispatch(batch)[2]
            between = time.perf_counter()
            self.combine(batch, y, handle)
            combines.append(time.perf_counter() - between)
            dispatches.append(between - started)
        return {
            "dispatch": graph_time(lambda: self.dispatch(batch)),
            "both": graph_time(lambda: self.combine(batch, y, self.dispatch(batch)[2])),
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
            "products": graph_time(lambda: products(received), 5),
            "layer": graph_time(whole, 5),
        }


def time_prefill(
    args: argparse.Namespace, buffer: deep_ep.Buffer, batch: Batch
) -> dict[str, float]:
    def dispatch(x: Any, config: deep_ep.Config) -> Any:
        to_ranks, _, to_experts, in_rank, _ = buffer.get_dispatch_layout(batch.ids, args.experts)
        return buffer.dispatch(
            x,
            num_tokens_per_rank=to_ranks,
            num_tokens_per_expert=to_experts,
            is_token_in_rank=in_rank,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            config=config,
        )

    def best(call: Callable[[deep_ep.Config], object]) -> float:
        return min(device_time(partial(call, config), 5) for config in configs)

    # DeepEP's time depends on the chunk size, so each direction takes its best.
    configs = [deep_ep.Config(args.prefill_sms, chunk, 256) for chunk in (4, 8, 16, 32)]
    rows, ids, weights, _, handle, _ = dispatch(batch.x, configs[0])
    first = dist.get_rank() * (args.experts // args.ranks)
    gains = torch.where(ids < 0, 0, weights * (first + ids + 1)).sum(1, keepdim=True)
    y = (rows * gains).bfloat16()
    batch.check(buffer.combine(y, handle, config=configs[0])[0], 0.01)

    fp8 = batch.x.to(torch.float8_e4m3fn), batch.weights.new_ones(len(batch.x), args.hidden // 128)
    return {
        "dispatch": best(lambda config: dispatch(fp8, config)),
        "combine": best(lambda config: buffer.combine(y, handle, config=config)),
        "host_dispatch": idle_host_time(lambda: dispatch(fp8, configs[0])),
        "host_combine": idle_host_time(lambda: buffer.combine(y, handle, config=configs[0])),
    }


def measure(args: argparse.Namespace) -> Results:
    if names := [name for name in MEASUREMENTS[:-1] if name in args.measurements]:
        decode = Decode(args)
        for name in names:
            for result in getattr(decode, name)():
                yield {"measurement": name, "sms": args.decode_sms, **result}
        line_up()
        decode.buffer.destroy()
    if "prefill" in args.measurements:
        deep_ep.Buffer.set_num_sms(args.prefill_sms)
        buffer = deep_ep.Buffer(dist.group.WORLD, 10**9, explicitly_destroy=True)
        for tokens in args.prefill_tokens:
            result = time_prefill(args, buffer, Batch.make(args, tokens))
            yield {"measurement": "prefill", "sms": args.prefill_sms, "tokens": tokens, **result}
        line_up()
        buffer.destroy()


def worker(rank: int, args: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", store, timedelta(minutes=2), args.ranks, rank)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(rank)
    if rank == 0:
        setting = {
            "gpu": torch.cuda.get_device_name(),
            "module": deep_ep.__file__,
            "placement": os.environ.get("EXPERTD_PLACEMENT", "auto"),
        }
        options = {name: value for name, value in vars(args).items() if name != "log"}
        print(json.dumps(setting | options), flush=True)
    try:
        for result in measure(args):
            if rank == 0:
                print(json.dumps(result), flush=True)
    finally:
        torch.cuda.synchronize()
    dist.destroy_process_group()


def read_log(path: str) -> Tensor:
    records = [json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()]
    ids = [record["topk_ids"] for record in records if "topk_ids" in record]
    if not ids:
        raise ValueError("no line has topk_ids")
    return torch.tensor(ids)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--intermediate", type=int, default=2048, help="an expert's inner size")
    parser.add_argument("--experts", type=int, help="256, or as many as the routing log names")
    parser.add_argument("--topk", type=int, default=8, help="a routing log overrides it")
    parser.add_argument("--decode-tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--decode-sms", type=int, default=32)
    parser.add_argument("--prefill-tokens", type=int, nargs="+", default=[4096])
    parser.add_argument("--prefill-sms", type=int, default=24)
    routing = parser.add_mutually_exclusive_group()
    routing.add_argument("--routing", metavar="FILE", help='lines of JSON with "topk_ids"')
    routing.add_argument("--same-experts", action="store_true", help="all choose the first top-k")
    args = parser.parse_args()

    args.log, named = None, 0
    if args.routing:
        try:
            args.log = read_log(args.routing)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {args.routing}: {error}")
        args.topk, named = args.log.shape[1], int(args.log.max()) + 1
    args.experts = args.experts or named or 256
    if args.experts < max(named, args.topk) or args.experts % args.ranks:
        parser.error(
            f"--experts must be a multiple of --ranks, and {max(named, args.topk)} or more"
        )
    if not torch.cuda.is_available():
        parser.error("there is no GPU; `expertctl bench` measures the CPU backend")
    return args


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        arguments = args, f"file://{folder}/store"
        ranks = spawn(worker, arguments, args.ranks, join=False)  # type: ignore[no-untyped-call]
        # ranks.join() kills the rest when one fails, and under MPS that can fault the whole GPU.
        for process in ranks.processes:
            process.join()
        ranks.join()


if __name__ == "__main__":
    main()
