"""The documentation's tables and chart are those that the benchmark's results give."""

import dataclasses
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUITE = runpy.run_path(str(ROOT / "benchmarks" / "case.py"))["SUITE"]
TIMES = """hooked hooked_apart hooked_cold hooked_late hooked_eager fused plain expanded dispatch
combine layout_vllm layout_sglang dispatch_vllm dispatch_sglang"""
PAGES = ("README.md", "docs/using/performance.md", "docs/using/deep_ep_ratio.svg")


def report(root, *options):
    command = [sys.executable, ROOT / "benchmarks" / "report.py", "--root", root, *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def write_results(root, name, module, time, cases=SUITE, gpu="a GPU"):
    setting = {"module": module, "version": "2.1.0", "gpu": gpu, "torch": "2.11"}
    with (root / "benchmarks" / "results" / f"{name}.jsonl").open("w") as file:
        for case in cases:
            results = [{"tokens": n, **dict.fromkeys(TIMES.split(), time)} for n in case.tokens]
            line = {**setting, "case": dataclasses.asdict(case), "results": results}
            print(json.dumps(line), file=file)


@pytest.fixture
def copy(tmp_path):
    """The pages, with results in which DeepEP always takes 7.7 times as long."""
    for folder in ("docs/using", "benchmarks/results"):
        (tmp_path / folder).mkdir(parents=True)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    write_results(tmp_path, "deepep", "DeepEP", 77.0)
    write_results(tmp_path, "expertd", "expertd", 10.0)
    return tmp_path


def test_docs_match_the_results():
    done = report(ROOT, "--check")
    assert done.returncode == 0, done.stderr


def test_new_results_reach_every_page(copy):
    assert "run benchmarks/report.py" in report(copy, "--check").stderr
    assert report(copy).returncode == 0
    assert report(copy, "--check").returncode == 0
    for page in PAGES:
        assert "7.70\N{MULTIPLICATION SIGN}" in (copy / page).read_text("utf-8")


def test_a_page_without_its_markers_is_refused(copy):
    (copy / "README.md").write_text("# expertd\n")
    assert "README.md lacks `<!-- generated: headline -->`" in report(copy).stderr


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"cases": SUITE[1:]}, "run suite.py again"),
        ({"module": "DeepEP"}, "not expertd"),
        ({"gpu": "another GPU"}, "expertd on another GPU"),
    ],
)
def test_results_that_cannot_be_compared_are_refused(copy, flaw, words):
    write_results(copy, "expertd", **{"module": "expertd", "time": 10.0, **flaw})
    done = report(copy)
    assert done.returncode == 1
    assert words in done.stderr
