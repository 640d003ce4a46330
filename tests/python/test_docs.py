"""Links in the Markdown files, and the pages that code cites, lead somewhere."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s:]+)\)")
CITATION = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.(?:md|svg)(?:#[\w-]+)?")


@pytest.fixture(scope="module")
def files():
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """The names that GitHub gives the headings, with a number behind each repeated one."""
    names = Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in HEADING.findall(prose(page))
    )
    return {f"{name}-{n}" if n else name for name, count in names.items() for n in range(count)}


def resolves(link, folder, page=None):
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


def test_links_resolve(files):
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in files
        if page.suffix == ".md"
        for link in LINK.findall(prose(page))
        if not resolves(link, page.parent, page)
    ]
    assert not broken, "\n".join(broken)


def test_pages_that_code_cites_exist(files):
    broken = [
        f"{file.relative_to(ROOT)}: {citation}"
        for file in files
        if file.suffix != ".md"
        for citation in CITATION.findall(file.read_text("utf-8", errors="replace"))
        if not resolves(citation, ROOT)
    ]
    assert not broken, "\n".join(broken)


def test_a_missing_page_or_heading_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# The `x_y` call\n## Again\n## Again\n```sh\n# Comment\n```\n")
    for link in ("a.md", "a.md#the-x_y-call", "a.md#again-1"):
        assert resolves(link, tmp_path)
    for link in ("b.md", "a.md#again-2", "a.md#comment"):
        assert not resolves(link, tmp_path)
