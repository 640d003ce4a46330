"""Runs each test that takes `rank` on all processes of one gloo group, for each device."""

import os
import sys

import pytest
import torch

import ranks
from crew import Crew
from expertd.serving import DROPINS
from mps import uses_mps

# Of an installed wheel, only `expertctl run` offers nixl_ep.
sys.path.append(str(DROPINS))

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CUDA = pytest.param("cuda", marks=NO_GPU)


def pytest_configure(config):
    config.addinivalue_line("markers", "only(device): the test applies to this device alone")
    config.addinivalue_line("markers", "kills: a worker or an engine dies, so not under MPS")
    config.addinivalue_line("markers", "crowds: its groups' engines may need more than MPS admits")


def pytest_runtest_setup(item):
    serves = os.environ.get("EXPERTD_TEST_PLACEMENT") == "daemon"
    unfit = item.get_closest_marker("kills") or (serves and item.get_closest_marker("crowds"))
    if unfit and uses_mps() and "cuda" in item.name:
        pytest.skip("run this without MPS")


def pytest_generate_tests(metafunc):
    chosen = any(
        "device" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    )
    if "device" in metafunc.fixturenames and not chosen:
        only = metafunc.definition.get_closest_marker("only")
        devices = {"cpu": "cpu", "cuda": CUDA}
        metafunc.parametrize("device", [devices[name] for name in (only.args if only else devices)])


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    pool = ranks.Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


@pytest.fixture
def crew(tmp_path, request):
    crew = Crew(tmp_path, may_kill=request.node.get_closest_marker("kills") is not None)
    yield crew
    crew.stop()


@pytest.fixture
def rank(pool, device):
    """In the test's own processes this is a ranks.Rank."""
    return pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "rank" not in pyfuncitem.funcargs:
        return None
    code, given = pyfuncitem.function.__code__, pyfuncitem.funcargs
    arguments = {name: given[name] for name in code.co_varnames[1 : code.co_argcount]}
    if failures := given["rank"].run(pyfuncitem.function, given["device"], arguments):
        pytest.fail("\n".join(failures), pytrace=False)
    return True
