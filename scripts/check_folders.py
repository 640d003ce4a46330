"""Checks that nothing which ships includes tests/, and that no folders include each other."""

import graphlib
import itertools
import re
import subprocess
import sys
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = re.compile(r'^\s*#\s*include "([^"]+)"', re.MULTILINE)

# For each folder and each other folder that it includes, one include as evidence.
Graph = dict[str, dict[str, str]]


def read_graph() -> Graph:
    patterns = ["*.c", "*.cc", "*.cu", "*.cuh", "*.h"]
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    graph: Graph = {}
    for file in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if not (ROOT / file).exists():
            continue
        folder = str(PurePosixPath(file).parent)
        for header in INCLUDE.findall((ROOT / file).read_text()):
            other = str(PurePosixPath(header).parent)
            if other not in (folder, ".") and (ROOT / other).is_dir():
                graph.setdefault(folder, {}).setdefault(other, f"{file} includes {header}")
    return graph


def is_test(folder: str) -> bool:
    return PurePosixPath(folder).parts[0] == "tests"


def find_faults(graph: Graph) -> list[str]:
    faults = [
        f"{evidence}, but what ships may not depend on tests/"
        for folder, others in graph.items()
        for other, evidence in others.items()
        if is_test(other) and not is_test(folder)
    ]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        # Each folder of the cycle is included by the next.
        cycle = error.args[1]
        steps = (graph[folder][other] for other, folder in itertools.pairwise(cycle))
        faults.append("folders include each other:\n  " + "\n  ".join(steps))
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(read_graph())) or None)
