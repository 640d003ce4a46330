"""Decode by PyTorch alone: sort by expert, NCCL's all-to-all both ways, and a weighted sum.

It is flattered: the counts are traded once, outside the timing; rows are not cast; and what arrives
is not regrouped from sources to experts. NCCL needs a GPU for each rank.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from batch import Batch
from case import Case, Results
from timing import graph_time


def all_to_all(case: Case) -> Results:
    group = dist.new_group(backend="nccl")
    for tokens in case.tokens:
        yield {"tokens": tokens, **time_calls(case, group, Batch.make(case, tokens))}
    dist.destroy_process_group(group)


def time_calls(case: Case, group: dist.ProcessGroup, batch: Batch) -> dict[str, float]:
    ids = batch.ids.flatten()
    to_ranks = torch.bincount(ids // case.local_experts, minlength=case.ranks)
    from_ranks = torch.empty_like(to_ranks)
    dist.all_to_all_single(from_ranks, to_ranks, group=group)
    sent, received = to_ranks.tolist(), from_ranks.tolist()

    def exchange(rows: Tensor, coming: list[int], going: list[int]) -> Tensor:
        out = rows.new_empty(sum(coming), *rows.shape[1:])
        dist.all_to_all_single(out, rows, coming, going, group)
        return out

    def dispatch() -> tuple[Tensor, Tensor]:
        order = ids.argsort()
        return exchange(batch.x.index_select(0, order // case.topk), received, sent), order

    def combine(y: Tensor, order: Tensor) -> Tensor:
        back = exchange(y, sent, received)
        terms = torch.empty_like(back).index_copy_(0, order, back).view(*batch.ids.shape, -1)
        return torch.bmm(weights, terms).squeeze(1)

    weights = batch.weights.bfloat16().unsqueeze(1)
    rows, order = dispatch()
    y = (rows.float() * (exchange(ids[order], received, sent)[:, None] + 1)).bfloat16()
    batch.check(combine(y, order), 0.02)
    return {
        **graph_time(dispatch).named("dispatch"),
        **graph_time(lambda: combine(y, dispatch()[1])).named("both"),
    }
