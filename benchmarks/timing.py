"""Timing steps that all ranks take together. Times are microseconds a call."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from turns import on_own_core, pass_turn

SAMPLES = 100
LEAD_IN = 3

Step = Callable[[], object]


class Time(NamedTuple):
    """Each is that of the rank for which it is largest."""

    p50: float
    p99: float

    def named(self, name: str) -> dict[str, float]:
        return {name: self.p50, f"{name}_p99": self.p99}


def line_up() -> None:
    torch.cuda.synchronize()
    dist.barrier()


def over_ranks(value: float, choose: Callable[[list[float]], float]) -> float:
    values = [0.0] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return round(choose(values), 1)


def device_time(step: Step, samples: int = SAMPLES, calls: int = 1) -> Time:
    """A sample is the time from the end of one step, which makes `calls` calls, to the next's."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(LEAD_IN + samples)]  # type: ignore[no-untyped-call]
    line_up()
    for mark in marks:
        step()
        mark.record()
    marks[-1].synchronize()
    spans = zip(marks[LEAD_IN - 1 :], marks[LEAD_IN:], strict=False)
    times = sorted(float(start.elapsed_time(end)) * 1000 / calls for start, end in spans)
    return Time(*(over_ranks(times[(samples - 1) * share // 100], max) for share in (50, 99)))


def eager_time(step: Step, calls: int = 20, samples: int = 3, rounds: int = 41) -> Time:
    """The median round. A sample is the mean over `calls` steps, queued as fast as the host can."""
    times = []
    with on_own_core():
        for _ in range(rounds):
            pass_turn()
            times.append(device_time(lambda: [step() for _ in range(calls)], samples, calls))
    return statistics.median_low(times)


def graph_time(step: Step, calls: int = 20, samples: int = SAMPLES) -> Time:
    """A sample is the mean over one replay of a graph of `calls` steps."""
    step()
    line_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            step()
    return device_time(graph.replay, samples, calls)


def added_time(step: Step, background: Step, samples: int) -> float:
    """The median by which a graph of `step`, which includes `background`, outlasts one of that."""
    whole, rest = (graph_time(each, samples=samples).p50 for each in (step, background))
    return round(whole - rest, 1)


def idle_host_time(step: Step) -> float:
    """The host's time in a call that may wait for peers: that of the rank that waits least."""
    samples = []
    for _ in range(21):
        line_up()
        started = time.perf_counter()
        step()
        samples.append(over_ranks((time.perf_counter() - started) * 1e6, min))
    return statistics.median(samples)
