"""The bar chart of DeepEP's time over expertd's, as SVG."""

import tables
from comparison import Comparison

ROWS = (
    tables.HOOKED,
    tables.COLD,
    tables.LATE,
    tables.FUSED,
    *tables.ELASTIC,
    *tables.LARGE_ELASTIC,
    tables.PREFILL_DISPATCH,
    tables.PREFILL_COMBINE,
)
WIDTH, TOP, LEFT, LONGEST_BAR = 740, 36, 330, 350
BAR, PITCH, GROUP_GAP = 14, 18, 8
FASTER, SLOWER = "#3b6ea5", "#b5651d"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{words}</text>'


def chart(comparison: Comparison) -> str:
    groups = [
        (row, {n: comparison.pair(row.case, row.time, n).ratio for n in row.case.tokens})
        for row in ROWS
    ]
    scale = LONGEST_BAR / max(1, *(max(ratios.values()) for _, ratios in groups))
    shapes, y = [], TOP
    for row, ratios in groups:
        shapes.append(text(10, y + BAR - 2, row.label.replace("`", "")))
        for tokens, ratio in ratios.items():
            length, colour = ratio * scale, FASTER if ratio >= 1 else SLOWER
            shapes += [
                text(LEFT - 8, y + BAR - 2, tables.batch_size(tokens), ' text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR}" fill="{colour}"/>',
                text(LEFT + max(length, scale) + 6, y + BAR - 2, tables.times(ratio)),
            ]
            y += PITCH
        y += GROUP_GAP
    title = f"{comparison.peer}'s time over expertd's, on one {comparison.gpu} (higher is better)"
    page = f'width="{WIDTH}" height="{y + PITCH}" font-family="sans-serif" font-size="13"'
    parity = f"M{LEFT + scale:.0f} {TOP - 4}V{y - 4}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {page}>',
            '<rect width="100%" height="100%" fill="white"/>',
            text(10, 20, title, ' font-weight="bold"'),
            *shapes,
            f'<path d="{parity}" stroke="black" stroke-dasharray="3"/>',
            text(LEFT + scale, y + 10, "equal", ' text-anchor="middle"'),
            "</svg>\n",
        ]
    )
