"""Prefill through `expertd`, with the rows in the window."""

import torch.distributed as dist

import expertd
from batch import Batch
from case import Case, Results
from timing import device_time, line_up


def window(case: Case) -> Results:
    row_bytes = 2 * case.hidden
    heap = (case.ranks + 2) * max(case.tokens) * row_bytes + (1 << 20)
    assert dist.group.WORLD is not None
    with expertd.Group(dist.group.WORLD, sms=case.sms, heap_bytes=heap) as group:
        for tokens in case.tokens:
            times = time_calls(case, group, Batch.make(case, tokens))
            yield {"tokens": tokens, **times}
        line_up()


def time_calls(case: Case, group: expertd.Group, batch: Batch) -> dict[str, float]:
    got = group.dispatch(batch.x, batch.ids, case.experts, weights=batch.weights)
    assert got.ids is not None and got.weights is not None
    first = group.local_experts(case.experts).start
    y = group.empty(got.x.shape).copy_(batch.run_experts(got.x, got.ids, got.weights, first))
    batch.check(group.combine(y, got.handle).x, 0.01)
    x, scales = (group.empty(t.shape, t.dtype).copy_(t) for t in batch.as_fp8())

    def dispatch(capacity: int | None) -> None:
        group.dispatch(
            x, batch.ids, case.experts, weights=batch.weights, scales=scales, capacity=capacity
        )

    return {
        **device_time(lambda: dispatch(case.ranks * len(x))).named("dispatch"),
        **device_time(lambda: dispatch(None)).named("counted_dispatch"),
        **device_time(lambda: group.combine(y, got.handle)).named("combine"),
    }
