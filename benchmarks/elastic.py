"""`deep_ep.ElasticBuffer` as servers call it: in a graph, with no host sync."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import deep_ep
from batch import Batch
from case import Case, Results
from timing import SAMPLES, graph_time, line_up

# A server states this maximum even when it sends fewer tokens.
DECODE_CAPACITY = 128


def elastic(case: Case) -> Results:
    assert dist.group.WORLD is not None
    for capacity, sizes in itertools.groupby(case.tokens, lambda n: max(n, DECODE_CAPACITY)):
        buffer = deep_ep.ElasticBuffer(
            dist.group.WORLD,
            num_max_tokens_per_rank=capacity,
            hidden=case.hidden,
            num_topk=case.topk,
            explicitly_destroy=True,
        )
        for tokens in sizes:
            batch = Batch.make(case, tokens)
            plain, expanded = (time_calls(case, buffer, batch, each) for each in (False, True))
            yield {"tokens": tokens, **plain, **expanded}
        line_up()
        buffer.destroy()


def time_calls(
    case: Case, buffer: deep_ep.ElasticBuffer, batch: Batch, expand: bool
) -> dict[str, float]:
    def dispatch(x: Any) -> Any:
        return buffer.dispatch(
            x,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            num_experts=case.experts,
            num_sms=case.sms,
            do_cpu_sync=False,
            do_expand=expand,
        )

    def combine(handle: Any) -> Tensor:
        return buffer.combine(y, handle, num_sms=case.sms)[0]

    rows, ids, weights, handle, _ = dispatch(batch.x)
    if expand:
        y = run_expanded_experts(case, rows, weights, handle)
    else:
        y = Batch.run_experts(rows, ids, weights, dist.get_rank() * case.local_experts)
    batch.check(combine(handle), 0.01)

    fp8, name = batch.as_fp8(), "expanded" if expand else "plain"
    calls, samples = (20, SAMPLES) if len(batch.x) <= DECODE_CAPACITY else (4, 20)
    return {
        **graph_time(lambda: combine(dispatch(fp8)[3]), calls, samples).named(name),
        **graph_time(lambda: dispatch(fp8), calls, samples).named(f"{name}_dispatch"),
    }


def run_expanded_experts(case: Case, rows: Tensor, weights: Tensor, handle: Any) -> Tensor:
    numbers = torch.arange(len(rows), device="cuda")
    local = torch.bucketize(numbers, handle.psum_num_recv_tokens_per_expert, right=True)
    first = dist.get_rank() * case.local_experts
    return Batch.run_experts(rows, local[:, None], weights[:, None], first)
