"""Writes the documentation's tables and chart from the suite's results in benchmarks/results.

A table replaces whatever lies between `<!-- generated: NAME -->` and `<!-- end generated -->`.
"""

import argparse
import re
import sys
from pathlib import Path

from comparison import Comparison
from ratio_chart import chart
from tables import PAGES

CHART = "docs/using/deep_ep_ratio.svg"
END = "<!-- end generated -->"


def fill(page: str, text: str, name: str, block: str) -> str:
    start = f"<!-- generated: {name} -->"
    pattern = re.compile(f"{start}(?:(?!<!-- generated).)*?{END}", re.DOTALL)
    text, found = pattern.subn(lambda _: f"{start}\n\n{block}\n\n{END}", text)
    if not found:
        raise ValueError(f"{page} lacks `{start}`, or the `{END}` after it")
    return text


def generate(root: Path) -> dict[str, str]:
    """Returns what each file should hold."""
    comparison = Comparison(root / "benchmarks" / "results")
    files = {CHART: chart(comparison)}
    for page, blocks in PAGES.items():
        files[page] = (root / page).read_text("utf-8")
        for name, block in blocks.items():
            files[page] = fill(page, files[page], name, block(comparison))
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a file is out of date")
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[1])
    args = parser.parse_args()
    try:
        files = generate(args.root)
        stale = [name for name in files if (args.root / name).read_text("utf-8") != files[name]]
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if args.check and stale:
        sys.exit(f"the results differ from {', '.join(stale)}; run benchmarks/report.py")
    for name in stale:
        (args.root / name).write_text(files[name], "utf-8")


if __name__ == "__main__":
    main()
