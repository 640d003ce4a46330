"""Failures of accepted operations, and who learns of them."""

import pickle
import time

import pytest
import torch

import expertd
from expertd._watcher import EXIT_STATUS, INTERVAL
from programs import run_python
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close


def test_a_bad_id_names_rank_operation_and_sequence(rank):
    batch = Batch(rank)
    ids = batch.ids.clone()
    if rank.index == 1:
        ids[2, 0] = EXPERTS
    with rank.join() as group:
        group.barrier()
        with pytest.raises(expertd.OperationError, match="token 2") as caught:
            group.dispatch_by_expert(batch.x, ids, EXPERTS, MAX_TOKENS)
            group.synchronize()
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.rank, error.operation, error.lane, error.sequence) == (1, "dispatch", 0, 1)
        assert error.code == "INVALID_ARGUMENT"
        got = group.dispatch(batch.x, batch.ids, EXPERTS)
        assert_close(group.combine(got.x, got.handle).x, batch.sum_of_copies())


def test_a_rank_that_leaves_is_blamed(rank):
    with rank.join() as group:
        if rank.index != 2:
            with pytest.raises(expertd.OperationError) as caught:
                group.barrier()
                group.synchronize()
            assert (caught.value.rank, caught.value.code) == (2, "UNAVAILABLE")
    with pytest.raises(expertd.Error, match="closed"):
        group.barrier()


@pytest.mark.only("cpu")
def test_a_late_rank_is_blamed_after_the_timeout(rank):
    with rank.join(timeout=3) as group:
        if rank.index != 0:
            with pytest.raises(expertd.OperationError) as caught:
                group.barrier()
            assert (caught.value.rank, caught.value.code) == (0, "DEADLINE_EXCEEDED")
        rank.gather(None)


@pytest.mark.only("cuda")
def test_without_the_watcher_a_failure_waits_for_close(rank):
    batch = Batch(rank)
    group = rank.join(watch=False)
    got = group.dispatch_by_expert(batch.x, torch.full_like(batch.ids, -2), EXPERTS, MAX_TOKENS)
    assert not got.counts.any()
    time.sleep(3 * INTERVAL)
    with pytest.raises(expertd.OperationError):
        group.close()


# On the CPU each call checks for itself, so that is switched off to leave a failure unseen.
UNSEEN_FAILURE = """
import time, torch, expertd
group = expertd.Group(name, 0, 1, device=device, slot_bytes=1 << 20)
x = torch.ones(2, 128, dtype=torch.bfloat16, device=device)
ids = torch.zeros(2, 1, dtype=torch.int64, device=device)
step = lambda: group.dispatch_by_expert(x, ids, 4, 8)
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    step = graph.replay
else:
    group.check = lambda: None
    group._membership.watcher.start()
ids.fill_(9)
for _ in range(3000):
    step()
    time.sleep(0.01)
"""


def test_the_watcher_ends_a_process_that_misses_a_failure(device, tmp_path):
    ended = run_python(f"name, device = {str(tmp_path)!r}, {device!r}" + UNSEEN_FAILURE, tmp_path)
    assert ended.returncode == EXIT_STATUS, ended.stderr
    assert "expertd: dispatch 0 on lane 0" in ended.stderr
