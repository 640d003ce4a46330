"""SGLang's own `deepep` and `nixl` dispatchers, unedited, on our modules."""

import pytest

from ranks import RANKS
from sglang_rig import Server

ALL = range(RANKS)


def launch(crew, device, port, world, *options):
    for rank in world:
        crew.start(rank, Server, device, port, world, *options)


@pytest.mark.parametrize("fp8", [False, True])
def test_deepep_prefills_and_decodes(crew, device, fp8):
    launch(crew, device, crew.new_store(), ALL, fp8)
    for hook in (False, True):
        crew.call(ALL, "use", "deepep", hook)
        for seed, prefills in enumerate([True, False, False, True, False]):
            crew.call(ALL, "forward", seed, prefills=prefills)


@pytest.mark.kills
def test_nixl_survives_a_rank_and_retires_it(crew, device):
    launch(crew, device, crew.new_store(), ALL, True)
    for hook in (False, True):
        crew.call(ALL, "use", "nixl", hook)
        crew.call(ALL, "forward", 0)
    crew.kill(1)
    crew.call([0, 2], "forward", 1, 1)
    assert crew.call([0, 2], "poll_faults") == [[1, 0, 1]] * 2
    crew.call([0, 2], "forward", 2, 1)


@pytest.mark.parametrize("reuse_graphs", [False, True])
def test_nixl_scales_up_and_down(crew, device, reuse_graphs):
    port = crew.new_store()
    launch(crew, device, port, range(2), False, reuse_graphs)
    crew.call([0, 1], "use", "nixl", True)
    for seed in range(2):
        crew.call([0, 1], "forward", seed, 2)
        launch(crew, device, port, range(2, 3), False, reuse_graphs)
        crew.call([2], "use", "nixl", True)
        crew.call([0, 1], "scale_up", 3)
        crew.call(ALL, "forward", seed)
        assert crew.call(ALL, "poll_faults") == [[1, 1, 1]] * 3
        crew.call([0, 1], "retire", [2])
        crew.stop(2)
    crew.call([0, 1], "forward", 2, 2)
