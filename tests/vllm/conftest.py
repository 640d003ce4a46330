"""These tests run a real `vllm serve`. scripts/test-vllm installs it."""

import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests" / "python")]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also the tests that CI has no time for")
    parser.addoption("--seed", type=int, default=0, help="for the victims and moments of faults")
    parser.addoption("--kills", type=int, default=30)
    parser.addoption("--stalls", type=int, default=10)
    parser.addoption("--ranks", type=int, default=4, help="of each start that those faults strike")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --all")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--all"):
        pytest.skip("needs --all")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from deployment import warm_up
    from model import make

    made = make(tmp_path_factory.mktemp("model"))
    warm_up(made)
    return made
