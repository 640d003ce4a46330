"""The documentation's tables, as Markdown. Each leads with the calls that servers make."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import case as cases
from case import Case
from comparison import Comparison


class Row(NamedTuple):
    label: str
    case: Case
    time: str


HOOKED = Row("Decode with receive hooks", cases.DECODE, "hooked")
APART = Row("Decode with hooks, a kernel before each hook", cases.DECODE, "hooked_apart")
COLD = Row("Decode with hooks, cold cache", cases.DECODE, "hooked_cold")
LATE = Row("Decode with hooks, one rank late", cases.DECODE, "hooked_late")
EAGER = Row("Decode with hooks, no graph", cases.DECODE, "hooked_eager")
FUSED = Row("Decode without hooks", cases.DECODE, "fused")
PLAIN = Row("`ElasticBuffer`", cases.ELASTIC, "plain")
EXPANDED = Row("`ElasticBuffer`, expanded", cases.ELASTIC, "expanded")
PREFILL_DISPATCH = Row("Prefill, dispatch", cases.PREFILL, "dispatch")
PREFILL_COMBINE = Row("Prefill, combine", cases.PREFILL, "combine")

HEADLINE = (
    (HOOKED, 1),
    (HOOKED, 16),
    (HOOKED, 128),
    (COLD, 16),
    (LATE, 16),
    (PLAIN, 16),
    (EXPANDED, 16),
    (PREFILL_DISPATCH, 4096),
    (PREFILL_COMBINE, 4096),
)
DECODE = (
    HOOKED,
    APART,
    COLD,
    LATE,
    Row("Decode with hooks and `enable_shrink`", cases.DECODE_SHRINK, "hooked"),
    EAGER,
    FUSED,
)
OTHER_DECODE = (
    HOOKED._replace(case=cases.DECODE_SMALL),
    HOOKED._replace(case=cases.DECODE_TWO_RANKS),
    LATE._replace(case=cases.DECODE_TWO_RANKS),
    HOOKED._replace(case=cases.DECODE_ONE_RANK),
    COLD._replace(case=cases.DECODE_ONE_RANK),
    EAGER._replace(case=cases.DECODE_ONE_RANK),
)
CALLS = (
    Row("Layout, as vLLM calls it", cases.CALLS, "layout_vllm"),
    Row("Layout, as SGLang calls it", cases.CALLS, "layout_sglang"),
    Row("Layout and dispatch, as vLLM calls them", cases.CALLS, "dispatch_vllm"),
    Row("Layout and dispatch, as SGLang calls them", cases.CALLS, "dispatch_sglang"),
)
DAEMON = tuple(row._replace(case=cases.DECODE_DAEMON) for row in (HOOKED, APART, COLD, LATE))
DAEMON_PREFILL = tuple(
    row._replace(case=cases.PREFILL_DAEMON) for row in (PREFILL_DISPATCH, PREFILL_COMBINE)
)
ELASTIC = (PLAIN, EXPANDED)
LARGE_ELASTIC = tuple(row._replace(case=cases.ELASTIC_LARGE) for row in ELASTIC)
PREFILL = tuple(
    row._replace(case=case)
    for case in (cases.PREFILL, cases.PREFILL_EIGHT_RANKS)
    for row in (PREFILL_DISPATCH, PREFILL_COMBINE)
)


def microseconds(time: float) -> str:
    return f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


def batch_size(tokens: int) -> str:
    return f"{tokens:,} token{'s' * (tokens != 1)}"


def ranks_by_sms(case: Case) -> str:
    return f"{case.ranks} \N{MULTIPLICATION SIGN} {case.sms}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def headline(comparison: Comparison) -> str:
    rows = []
    for row, tokens in HEADLINE:
        pair = comparison.pair(row.case, row.time, tokens)
        rows.append([row.label, f"{tokens:,}", *map(microseconds, pair), times(pair.ratio)])
    subject = f"µs on one {comparison.gpu}"
    return markdown([subject, "Tokens a rank", comparison.peer, "expertd", "Ratio"], rows)


def by_batch_size(rows: Sequence[Row]) -> Callable[[Comparison], str]:
    """A cell has DeepEP's time, expertd's, and their ratio."""
    sizes = rows[0].case.tokens
    header = ["Calls", "Shape", "Ranks \N{MULTIPLICATION SIGN} SMs", *map(batch_size, sizes)]

    def cells(comparison: Comparison, row: Row) -> list[str]:
        pairs = [comparison.pair(row.case, row.time, tokens) for tokens in sizes]
        texts = [f"{' / '.join(map(microseconds, p))}: **{times(p.ratio)}**" for p in pairs]
        return [row.label, row.case.shape, ranks_by_sms(row.case), *texts]

    return lambda comparison: markdown(header, (cells(comparison, row) for row in rows))


def setting(comparison: Comparison) -> str:
    torch = comparison.expertd.setting["torch"]
    return f"The tables compare {comparison.peer} on one {comparison.gpu}, with PyTorch {torch}."


# For each page, the blocks that it has.
PAGES: dict[str, dict[str, Callable[[Comparison], str]]] = {
    "README.md": {"headline": headline},
    "docs/using/performance.md": {
        "setting": setting,
        "decode": by_batch_size(DECODE + OTHER_DECODE),
        "elastic": by_batch_size(ELASTIC),
        "elastic-large": by_batch_size(LARGE_ELASTIC),
        "prefill": by_batch_size(PREFILL),
        "calls": by_batch_size(CALLS),
        "daemon": by_batch_size(DAEMON),
        "daemon-prefill": by_batch_size(DAEMON_PREFILL),
    },
}
