"""Copies the licence notices of all code in the wheel that is not expertd's own.

The build says what that code is: the headers that it has included, the archives that it has linked,
and the shared libraries that its results load. Each notice comes from the installed package that
owns such a file, so no list has to be kept by hand.
"""

import argparse
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[1]
NOTICE = re.compile(r"licen[cs]e|notice|copying|eula", re.IGNORECASE)


class Package(NamedTuple):
    name: str
    owns: set[Path]
    notices: list[Path]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def ingredients(ninja: Path, build: Path, results: list[Path]) -> set[Path]:
    targets = [result.relative_to(build) for result in results]
    linked = output_of(ninja, "-C", build, "-t", "inputs", *targets).splitlines()
    objects = [name for name in linked if name.endswith(".o")]
    archives = [name for name in linked if name.endswith(".a")]
    headers = re.findall(r"(?m)^ +(.+)", output_of(ninja, "-C", build, "-t", "deps", *objects))
    libraries = re.findall(r"=> (/.+) \(0x", output_of("ldd", *results))
    return {(build / name).resolve() for name in {*archives, *headers, *libraries}}


def notices_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if NOTICE.match(file.name) and file.is_file()]


def debian_packages(files: Iterable[Path]) -> Iterator[Package]:
    # dpkg knows some files of /usr/lib only by their older names in /lib.
    names = {name: file for file in files for name in (str(file), str(file).removeprefix("/usr"))}
    # It fails if any of the names has no owner, and still prints the owners of the others.
    search = subprocess.run(
        ["dpkg-query", "--search", *names], capture_output=True, text=True, check=False
    )
    owned: dict[str, set[Path]] = {}
    for package, name in re.findall(r"(?m)^([^\s:,]+)\S*: (/.+)", search.stdout):
        owned.setdefault(package, set()).add(names[name])
    for package, owns in owned.items():
        notice = Path("/usr/share/doc", package, "copyright")
        # Debian keeps the full texts of the common licences in one place, and refers to them.
        text = notice.read_text(errors="replace")
        common = Path("/usr/share/common-licenses").iterdir()
        cited = [file for file in common if re.search(rf"{re.escape(str(file))}(?![-\w])", text)]
        yield Package(package, owns, [notice, *cited])


def pip_packages(folder: Path) -> Iterator[Package]:
    for info in folder.glob("*.dist-info"):
        package = importlib.metadata.PathDistribution(info)
        owns = {folder / file for file in package.files or []}
        yield Package(package.name, owns, notices_in(info))


def conda_packages(folder: Path) -> Iterator[Package]:
    for record in folder.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        notices = notices_in(Path(package["extracted_package_dir"], "info"))
        yield Package(package["name"], {folder / file for file in package["files"]}, notices)


def packages_around(files: set[Path], nvcc: str) -> Iterator[Package]:
    yield from debian_packages(files)
    for folder in sorted({folder for file in files for folder in file.parents}):
        yield from pip_packages(folder)
        yield from conda_packages(folder)
    # A toolkit that no package manager has installed keeps its notices within itself.
    if nvcc:
        toolkit = Path(nvcc).resolve().parents[1]
        owns = {file for file in files if file.is_relative_to(toolkit)}
        yield Package("cuda-toolkit", owns, notices_in(toolkit))


def copy_notices(package: Package, output: Path) -> None:
    if not package.notices:
        sys.exit(f"the wheel would hold code of {package.name}, whose licence is not installed")
    folder = output / package.name
    folder.mkdir(parents=True)
    distinct = {notice.read_bytes(): notice for notice in sorted(package.notices)}
    for number, notice in enumerate(distinct.values()):
        taken = (folder / notice.name).exists()
        shutil.copyfile(notice, folder / (f"{number}-{notice.name}" if taken else notice.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ninja", type=Path, required=True)
    parser.add_argument("--build", type=Path, required=True, help="the build folder")
    parser.add_argument("--nvcc", required=True, help="empty for a build without CUDA")
    parser.add_argument("--output", type=Path, required=True, help="gets a folder for each package")
    parser.add_argument("results", type=Path, nargs="+", help="the wheel's programs and libraries")
    options = parser.parse_args()

    files = ingredients(options.ninja, options.build, options.results)
    left = set(files)
    for package in packages_around(files, options.nvcc):
        if left & package.owns:
            left -= package.owns
            copy_notices(package, options.output)
    ours = {SOURCE, options.build.resolve()}
    if unknown := sorted(str(file) for file in left if ours.isdisjoint(file.parents)):
        sys.exit("no package gives a licence for these parts of the wheel:\n" + "\n".join(unknown))


if __name__ == "__main__":
    main()
