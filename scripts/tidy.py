"""Runs clang-tidy on source files, for scripts/lint.

usage: tidy.py CLANG_TIDY BUILD_FOLDER FILE...

Parsing the libraries' headers takes most of clang-tidy's time, so the files of one target are
checked as one text. They are joined rather than included, since some checks look only at the main
file. A file that draws a diagnostic there, which may be no more than a name that another file has
too, is checked again alone, and only that result counts.
"""

import bisect
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

CONFIG = Path(__file__).resolve().parent.parent / ".clang-tidy"
MAX_FILES = 16


@dataclass(frozen=True)
class Target:
    """What the files of a batch have in common."""

    name: str
    folder: str
    suffix: str
    flags: tuple[str, ...]


def sources_in(file: Path) -> list[Path]:
    """The file itself, or those that it includes if it is one of CMake's unity files."""
    if file.parent.name != "Unity":
        return [file]
    return [Path(name).resolve() for name in re.findall(r'#include "(.+)"', file.read_text())]


def read_targets(build: Path) -> dict[Path, Target]:
    """The first target that compiles each file."""
    targets: dict[Path, Target] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        command, _, output = entry["command"].partition(" -o ")
        # Clang cannot read GCC's precompiled headers. Without them, a missing include shows too.
        flags = shlex.split(re.sub(r" -include \S*cmake_pch\S*| -fpch-preprocess", "", command))
        file = Path(entry["file"]).resolve()
        name = output.partition(".dir/")[0]
        for source in sources_in(file):
            target = Target(name, entry["directory"], source.suffix, tuple(flags[1:]))
            targets.setdefault(source, target)
    return targets


def tidy(program: str, target: Target, file: Path) -> str | None:
    """Returns the diagnostics, or None if the file is clean."""
    result = subprocess.run(
        [
            program,
            "--quiet",
            f"--config-file={CONFIG}",
            file,
            "--",
            "-ferror-limit=0",
            *target.flags,
        ],
        cwd=target.folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    return f"{file}:\n{result.stdout}" if result.returncode else None


def suspects(program: str, target: Target, files: list[Path]) -> list[Path]:
    """Checks the files as one. Returns those at fault, or all if the fault is in a header."""
    texts = [file.read_text() + "\n" for file in files]
    last_lines = list(accumulate(text.count("\n") for text in texts))
    with tempfile.NamedTemporaryFile("w", suffix=target.suffix) as joined:
        joined.writelines(texts)
        joined.flush()
        output = tidy(program, target, Path(joined.name))
    if output is None:
        return []
    lines = re.findall(rf"^{re.escape(joined.name)}:(\d+):\d+: error:", output, re.MULTILINE)
    return sorted({files[bisect.bisect_left(last_lines, int(line))] for line in lines}) or files


def check(program: str, target: Target, files: list[Path]) -> list[str]:
    alone: list[Path] = []
    # An error can hide other diagnostics, so what remains of the batch is checked again.
    while len(files) > 1:
        faulty = suspects(program, target, files)
        alone += faulty
        files = [file for file in files if file not in faulty] if faulty else []
    return [output for file in alone + files if (output := tidy(program, target, file))]


def main(program: str, build: str, *names: str) -> int:
    targets = read_targets(Path(build))
    groups: dict[Target, list[Path]] = defaultdict(list)
    status = 0
    for name in names:
        file = Path(name).resolve()
        if file in targets:
            groups[targets[file]].append(file)
        else:
            print(f"clang-tidy cannot check {name}: no target in {build} compiles it", flush=True)
            # Only a build with CUDA has every file.
            status |= any(target.suffix == ".cu" for target in targets.values())
    batches = [
        (target, files[first : first + MAX_FILES])
        for target, files in groups.items()
        for first in range(0, len(files), MAX_FILES)
    ]
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(jobs) as pool:
        for outputs in pool.map(lambda batch: check(program, *batch), batches):
            for output in outputs:
                print(output, flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
