"""Failures of accepted operations, and who learns of them."""

import json
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import expertd
from expertd._library import NATIVE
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


def test_each_thread_gets_the_failure_of_its_own_lane(rank):
    batch, both = Batch(rank), threading.Barrier(2, timeout=30)

    def work(lane):
        """Lane 0 fails first, and lane 1 is the first to ask."""
        ids = batch.ids if lane else torch.full_like(batch.ids, EXPERTS)
        failures = []

        def attempt(call, *arguments, **options):
            try:
                call(*arguments, **options)
            except expertd.OperationError as error:
                failures.append(error.lane)

        for turn in (0, 1, 1, 0):
            if turn == lane:
                attempt(group.dispatch, batch.x, ids, EXPERTS, capacity=48, lane=lane)
            both.wait()
        for turn in (1, 0):
            if turn == lane:
                attempt(group.synchronize)
            both.wait()
        return set(failures)

    with rank.join(watch=False) as group, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, (0, 1))) == [{0}, set()]


@pytest.mark.only("cpu")
def test_a_check_leaves_a_call_in_another_thread_its_failure(rank):
    batch, group = Batch(rank), rank.group

    def fail():
        for _ in range(20):
            with pytest.raises(expertd.OperationError, match="capacity is 1"):
                group.dispatch(batch.x, batch.ids, EXPERTS, capacity=1)

    with ThreadPoolExecutor(1) as threads:
        failing = threads.submit(fail)
        while not failing.done():
            group.check()
        failing.result()


def engine_of(roster):
    command = [NATIVE / "bin" / "expertctl", "status", "--json", "--socket", roster.daemon.socket]
    groups = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["groups"]
    return next(each for each in groups if each["name"] == roster.name)["ranks"][0]["engine_pid"]


@pytest.mark.only("cpu")
def test_an_engine_that_wakes_up_late_leaves_the_memory_alone(rank):
    """Each rank has a group of its own. Rank 0 stops its engine before a combine, and rank 1 once
    the first sums are there. On a GPU the kernels of a stopped engine would go on."""
    name = rank.gather(f"late-{os.getpid()}")[rank.index]
    if rank.index == 2:
        return
    roster, tokens = expertd.Roster.named(name, 0, 1), 1 << 15
    sizes = {"heap_bytes": 16 << 20, "staging_bytes": 32 << 20}
    with expertd.Group(roster, device="cpu", placement="daemon", timeout=0.5, **sizes) as group:
        x, ids = torch.ones(tokens, 64).bfloat16(), torch.zeros(tokens, 1, dtype=torch.int32)
        got = group.dispatch(x, ids, 1)
        out, engine = group.empty((tokens, 64)).zero_(), engine_of(roster)
        with ThreadPoolExecutor(1) as threads:

            def combine_for_ever():
                while True:
                    group.combine(got.x, got.handle, out=out)

            try:
                if rank.index == 0:
                    os.kill(engine, signal.SIGSTOP)
                combines = threads.submit(combine_for_ever)
                while rank.index == 1 and not out[0, 0] and not combines.done():
                    pass
                os.kill(engine, signal.SIGSTOP)
                assert "did not answer" in str(combines.exception())
                assert out.isnan().all()
                out.fill_(42)
            finally:
                os.kill(engine, signal.SIGCONT)
        group.reset()
        assert (out == 42).all()
        assert group.combine(got.x, got.handle, out=out).x.equal(x)


@pytest.mark.only("cuda")
def test_without_the_watcher_a_failure_waits_for_close(rank):
    batch = Batch(rank)
    group = rank.join(watch=False)
    got = group.dispatch_by_expert(batch.x, torch.full_like(batch.ids, -2), EXPERTS, MAX_TOKENS)
    assert not got.counts.any()
    time.sleep(1.5)
    with pytest.raises(expertd.OperationError):
        group.close()


UNSEEN_FAILURE = """
import time, torch, expertd
group = expertd.Group(name, 0, 1, device=device, slot_bytes=1 << 20)
x = torch.ones(2, 128, dtype=torch.bfloat16, device=device)
ids = torch.zeros(2, 1, dtype=torch.int64, device=device)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    group.dispatch_by_expert(x, ids, 4, 8)
ids.fill_(9)
for _ in range(3000):
    graph.replay()
    time.sleep(0.01)
"""


@pytest.mark.only("cuda")
@pytest.mark.kills
def test_the_watcher_ends_a_process_that_misses_a_failure(device, tmp_path):
    ended = run_python(f"name, device = {str(tmp_path)!r}, {device!r}" + UNSEEN_FAILURE, tmp_path)
    assert ended.returncode == 70, ended.stderr
    assert "expertd: dispatch 0 on lane 0" in ended.stderr
