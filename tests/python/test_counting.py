"""The host's wait for counts, against a stream that a script plays."""

import types
from unittest import mock

import pytest
import torch

from expertd import _counting, _cuda

RANKS, LOCAL = 2, 3


@pytest.mark.parametrize(
    ("writes", "busy_after", "expected", "synchronises"),
    [
        pytest.param([{}, {0: 4, 1: 0, 2: 1, 3: 0, 4: 5}], True, (4, [1, 0, 5]), False, id="late"),
        pytest.param([{0: 4}, {4: 5, 3: 0}, {2: 1, 1: 2}], True, (6, [1, 0, 5]), False, id="torn"),
        pytest.param([dict.fromkeys(range(5), 0)], True, (0, [0, 0, 0]), True, id="failed"),
        pytest.param([{}], False, (0, [0, 0, 0]), True, id="never written"),
    ],
)
def test_the_host_reads_all_of_a_count_and_none_of_the_last(
    writes, busy_after, expected, synchronises
):
    landing, stream, steps = (
        _counting.Landing(RANKS, torch.device("cpu"), pytest.fail),
        mock.Mock(),
        iter(writes),
    )
    landing._memory.fill_(9)

    def query():
        step = next(steps, None)
        assert step is not None or not busy_after, "it waits for what is behind the count"
        for index, count in (step or {}).items():
            landing._memory[index] = count
        return 0 if step is None else _cuda.NOT_READY

    landing.clear(LOCAL)
    with mock.patch.object(_cuda, "query_of", lambda _: query):
        assert landing.read(LOCAL, types.SimpleNamespace(stream=stream)) == expected
    assert stream.synchronize.called == synchronises


def test_a_handler_that_raises_in_the_wait_gives_the_group_up():
    abandon = mock.Mock()
    landing = _counting.Landing(RANKS, torch.device("cpu"), abandon)
    landing.clear(LOCAL)
    query = mock.Mock(side_effect=[_cuda.NOT_READY, TimeoutError])
    with mock.patch.object(_cuda, "query_of", lambda _: query), pytest.raises(TimeoutError):
        landing.read(LOCAL, types.SimpleNamespace(stream=mock.Mock()))
    abandon.assert_called_once()
