"""The tokens that a benchmark sends."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from case import Case


@dataclass
class Batch:
    """One rank's tokens. For the check, expert e multiplies a row by e + 1."""

    x: Tensor
    ids: Tensor
    weights: Tensor

    @classmethod
    def make(cls, case: Case, tokens: int) -> "Batch":
        if case.routing is not None:
            log = read_log(case.routing)
            ids = log[(torch.arange(tokens) + dist.get_rank() * tokens) % len(log)]
        elif case.same_experts:
            ids = torch.arange(case.topk).repeat(tokens, 1)
        else:
            ids = torch.rand(tokens, case.experts).topk(case.topk).indices
        x = torch.randn(tokens, case.hidden, dtype=torch.bfloat16, device="cuda")
        return cls(x, ids.cuda(), torch.rand(ids.shape).softmax(1).cuda())

    def check(self, out: Tensor, tolerance: float) -> None:
        expected = self.x * (self.weights * (self.ids + 1)).sum(1, keepdim=True)
        error = float(((out - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error < tolerance:
            raise RuntimeError(f"rank {dist.get_rank()} got back a token that is off by {error}")

    @staticmethod
    def run_experts(rows: Tensor, ids: Tensor, weights: Tensor, first: int) -> Tensor:
        """For rows in the token layout, on the rank whose first expert is `first`."""
        gains = torch.where(ids < 0, 0, weights * (first + ids + 1)).sum(1, keepdim=True)
        return (rows * gains).bfloat16()

    def as_fp8(self) -> tuple[Tensor, Tensor]:
        tokens, hidden = self.x.shape
        return self.x.to(torch.float8_e4m3fn), self.weights.new_ones(tokens, -(-hidden // 128))


def read_log(path: str) -> Tensor:
    records = [json.loads(line) for line in Path(path).read_text().splitlines() if line.strip()]
    ids = [record["topk_ids"] for record in records if "topk_ids" in record]
    if not ids:
        raise ValueError("no line has topk_ids")
    return torch.tensor(ids)
