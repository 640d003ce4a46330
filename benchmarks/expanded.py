"""ElasticBuffer's expanded dispatch, beside a plain copy of the bytes that it writes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

import deep_ep
from batch import Batch
from case import Case, Results
from elastic import run_expanded_experts
from timing import Step, device_time, line_up, over_ranks

ALIGNMENT = 128
SAMPLES = 40


def expanded(case: Case) -> Results:
    assert dist.group.WORLD is not None
    for tokens in case.tokens:
        buffer = deep_ep.ElasticBuffer(
            dist.group.WORLD,
            num_max_tokens_per_rank=tokens,
            hidden=case.hidden,
            num_topk=case.topk,
            explicitly_destroy=True,
        )
        batch = Batch.make(case, tokens)
        yield {
            "tokens": tokens,
            "rows": "fp8",
            **time_dispatches(case, buffer, batch, batch.as_fp8()),
        }
        times = time_dispatches(case, buffer, batch, batch.x) | time_combine(case, buffer, batch)
        yield {"tokens": tokens, "rows": "bf16", **times}
        line_up()
        buffer.destroy()


def dispatcher(case: Case, buffer: deep_ep.ElasticBuffer, batch: Batch) -> functools.partial[Any]:
    return functools.partial(
        buffer.dispatch,
        topk_weights=batch.weights,
        num_experts=case.experts,
        expert_alignment=ALIGNMENT,
        num_sms=case.sms,
        do_expand=True,
        do_zero_padding=True,
    )


def time_dispatches(
    case: Case, buffer: deep_ep.ElasticBuffer, batch: Batch, x: object
) -> dict[str, float]:
    dispatch = functools.partial(dispatcher(case, buffer, batch), x)
    rows, _, weights, handle, _ = dispatch(batch.ids)
    written = sum(t.nbytes for t in (*(rows if isinstance(rows, tuple) else (rows,)), weights))
    # The first rank of each GPU copies as much as that GPU's ranks write.
    gpus, all_mb = min(torch.cuda.device_count(), case.ranks), over_ranks(written / 1e6, sum)
    copied = int(all_mb * 1e6 / gpus) // 256 * 256 if dist.get_rank() < gpus else 0
    source, target = torch.empty(2, copied, dtype=torch.uint8, device="cuda")
    steps: dict[str, Step] = {
        "copy": lambda: target.copy_(source),
        "dispatch": lambda: dispatch(batch.ids, do_cpu_sync=False),
        "counted_dispatch": lambda: dispatch(batch.ids),
        "cached_dispatch": lambda: dispatch(handle=handle),
        "by_column": lambda: dispatch(handle=handle, use_tma_aligned_col_major_sf=True),
    }
    times = {name: device_time(step, SAMPLES).p50 for name, step in steps.items()}
    return {"written_mb": all_mb, **times}


def time_combine(case: Case, buffer: deep_ep.ElasticBuffer, batch: Batch) -> dict[str, float]:
    rows, _, weights, handle, _ = dispatcher(case, buffer, batch)(batch.x, batch.ids)
    y = run_expanded_experts(case, rows, weights, handle)
    batch.check(buffer.combine(y, handle)[0], 0.01)
    return {"combine": device_time(lambda: buffer.combine(y, handle), SAMPLES).p50}
