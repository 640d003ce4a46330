"""What one measurement is of."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

# A measurement gives one dictionary for each batch size. Times are microseconds a call.
Results = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Case:
    measurement: str
    ranks: int = 4
    sms: int = 32
    tokens: tuple[int, ...] = (1, 16, 128)
    hidden: int = 7168
    experts: int = 256
    topk: int = 8
    intermediate: int = 2048
    enable_shrink: bool = False
    zero_copy: bool = False
    routing: str | None = None
    same_experts: bool = False
    placement: str = ""
    """For expertd, in place of $EXPERTD_PLACEMENT. DeepEP has only the case without it."""

    @property
    def local_experts(self) -> int:
        return self.experts // self.ranks

    @property
    def shape(self) -> str:
        return f"{self.hidden}/{self.experts}/{self.topk}"


# The cases of the suite, which the tables in the documentation are made from.
DECODE = Case("decode")
DECODE_SHRINK = Case("decode", enable_shrink=True)
DECODE_SMALL = Case("decode", hidden=2048, experts=128)
DECODE_TWO_RANKS = Case("decode", ranks=2, sms=64)
DECODE_ONE_RANK = Case("decode", ranks=1, sms=132, experts=128)
ELASTIC = Case("elastic")
ELASTIC_LARGE = Case("elastic", sms=24, tokens=(512, 4096))
PREFILL = Case("prefill", sms=24, tokens=(4096,))
PREFILL_EIGHT_RANKS = Case("prefill", ranks=8, sms=16, tokens=(4096,))
CALLS = Case("calls", sms=24, tokens=(128, 512))
DECODE_DAEMON = replace(DECODE, placement="daemon")
PREFILL_DAEMON = replace(PREFILL, placement="daemon")

SUITE = (
    DECODE,
    DECODE_SHRINK,
    DECODE_SMALL,
    ELASTIC,
    ELASTIC_LARGE,
    PREFILL,
    CALLS,
    DECODE_DAEMON,
    PREFILL_DAEMON,
    DECODE_TWO_RANKS,
    DECODE_ONE_RANK,
    PREFILL_EIGHT_RANKS,
)
