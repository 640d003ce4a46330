"""Starts the ranks, and runs cases on them."""

import importlib
import itertools
import multiprocessing
import tempfile
from collections.abc import Sequence
from pathlib import Path

from case import Case


def run_rank(rank: int, cases: Sequence[Case], store: str, output: Path) -> None:
    # Not at the top: a process that has imported DeepEP cannot fork one that uses CUDA.
    from rank import run_cases

    run_cases(rank, cases, store, output)


def launch(cases: Sequence[Case], output: Path | None) -> bool:
    """Prints a line of JSON for each case, also to `output`. Returns whether all cases ran.

    Successive cases with the same number of ranks share their processes. Those are forked, which
    spares each the import of PyTorch, so this process must not have used CUDA.
    """
    importlib.import_module("torch")
    start = multiprocessing.get_context("fork").Process
    with tempfile.TemporaryDirectory() as folder:
        output = output or Path(folder, "results")
        output.write_text("")
        for number, (ranks, some) in enumerate(itertools.groupby(cases, lambda case: case.ranks)):
            arguments = list(some), f"file://{folder}/{number}", output
            processes = [start(target=run_rank, args=(rank, *arguments)) for rank in range(ranks)]
            for process in processes:
                process.start()
            # No rank is killed when another fails, since under MPS that can fault the whole GPU.
            for process in processes:
                process.join()
            if any(process.exitcode for process in processes):
                return False
    return True
