"""Signals, threads and forks that meet a call or `close`."""

import contextlib
import os
import signal
import subprocess
import threading
import uuid

import pytest
import torch

import expertd
from programs import daemon_at, eventually, run_python, start_python
from ranks import RANKS, TEST_SECONDS, environment
from reference import EXPERTS, Batch

cpu_only = pytest.mark.only("cpu")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a PID namespace")

# No wait that these tests end could end by itself before the test's own limit.
PATIENT = {"timeout": 2 * TEST_SECONDS, "watch": False}


@contextlib.contextmanager
def alarm(handler, every=0):
    earlier = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, every or 0.5, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def ctrl_c():
    raise KeyboardInterrupt


def meet(group):
    group.barrier()
    group.synchronize()


def assert_the_others_hear(rank, group):
    """That rank 0 has left, although it does nothing more meanwhile."""
    rank.gather(None)
    if rank.index != 0:
        # Rank 0 may have posted its part of the first operation.
        with contextlib.suppress(expertd.OperationError):
            meet(group)
        with pytest.raises(expertd.OperationError, match="rank 0") as failure:
            meet(group)
        assert failure.value.rank == 0
    rank.gather(None)


@pytest.mark.parametrize("wait", ["operation", "counts", "reset", "close"])
def test_ctrl_c_ends_a_wait_and_the_peers_hear(rank, wait):
    batch = Batch(rank)
    with rank.join(**PATIENT) as group:
        calls = {
            "operation": lambda: meet(group),
            "counts": lambda: group.dispatch(batch.x, batch.ids, EXPERTS),
            "reset": group.reset,
            "close": lambda: (group.barrier(), group.close()),
        }
        if rank.index == 0:
            with pytest.raises(KeyboardInterrupt), alarm(ctrl_c):
                calls[wait]()
            with pytest.raises(expertd.Error, match="closed"):
                meet(group)
        assert_the_others_hear(rank, group)


def test_ctrl_c_ends_a_join_and_frees_its_rank(rank):
    roster = expertd.Roster.over(rank.world)
    options = {"device": rank.device, "slot_bytes": 1 << 20, **PATIENT}
    if rank.index == 0:
        with pytest.raises(KeyboardInterrupt), alarm(ctrl_c):
            expertd.Group(roster, **options)
    rank.gather(None)
    with expertd.Group(roster, **options) as group:
        meet(group)


def test_a_handler_that_returns_disturbs_nothing(rank):
    alarms = []
    with rank.join(**PATIENT) as group:
        if rank.index == 0:
            meet(group)
            return
        # Rank 2 comes only once a handler has run in the wait of rank 1.
        if rank.index == 2:
            torch.distributed.recv(torch.zeros(1), 1)
            meet(group)
            return

        def handler():
            alarms.append(None)
            if len(alarms) == 5:
                torch.distributed.send(torch.zeros(1), 2)

        with alarm(handler, every=0.05):
            meet(group)


@cpu_only
def test_a_handler_closes_the_group_that_its_thread_waits_in(rank):
    with rank.join(**PATIENT) as group:
        if rank.index == 0:
            with pytest.raises(expertd.Error, match="has left"), alarm(group.close):
                meet(group)
        assert_the_others_hear(rank, group)


@cpu_only
def test_a_handler_cannot_use_the_lane_that_its_thread_waits_on(rank):
    def handler():
        for call in (group.barrier, group.reset):
            with pytest.raises(expertd.Error, match="signal handler"):
                call()
        rank.gather(None)

    with rank.join(**PATIENT) as group:
        if rank.index != 0:
            rank.gather(None)
        with alarm(handler) if rank.index == 0 else contextlib.nullcontext():
            meet(group)


@cpu_only
def test_close_races_with_every_kind_of_call(rank):
    for _ in range(10):
        group = rank.join(heap_bytes=1 << 16, policy="mask", **PATIENT)
        calls = [group.barrier, group.check, group.waiting, group.masked, group.waited_ns]
        calls += [group.synchronize, lambda group=group: group.empty((64,)).zero_()]
        running, endings = threading.Barrier(len(calls) + 1), []

        def repeat(call, running=running, endings=endings):
            running.wait()
            try:
                while True:
                    call()
                    os.sched_yield()
            except Exception as error:
                endings.append(isinstance(error, expertd.Error))

        threads = [threading.Thread(target=repeat, args=(call,)) for call in calls]
        for thread in threads:
            thread.start()
        running.wait()
        group.close()
        for thread in threads:
            thread.join()
        assert endings == [True] * len(calls)


def test_close_leaves_although_a_window_tensor_lives(rank):
    roster = expertd.Roster.over(rank.world)
    options = {"device": rank.device, "slot_bytes": 1 << 20, "heap_bytes": 1 << 16, **PATIENT}
    with expertd.Group(roster, **options) as group:
        kept = group.empty((64,), torch.float32).fill_(rank.index)
        if rank.index == 0:
            group.close()
        assert_the_others_hear(rank, group)
    with expertd.Group(roster, **options) as again:
        again.empty((64,), torch.float32).fill_(RANKS)
        meet(again)
    assert kept.tolist() == [rank.index] * 64


EXITS_BESIDE_A_CALL = """
import contextlib, threading, time, expertd
group = expertd.Group(name, 0, 1, device="cpu", slot_bytes=1 << 16)
def meet():
    while True:
        with contextlib.suppress(expertd.Error):
            group.barrier()
threading.Thread(target=meet, daemon=True).start()
time.sleep(0.2)
"""


def test_a_program_may_exit_while_a_daemon_thread_calls(tmp_path):
    ended = run_python(f"name = {str(tmp_path)!r}" + EXITS_BESIDE_A_CALL, tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")


FORKS_AND_WAITS = """
import os, sys, time, expertd
os.environ["EXPERTD_SOCKET"] = socket
group = expertd.Group(name, 1, 2, device="cpu", slot_bytes=1 << 16, policy="mask", timeout=3600)
time.sleep(0.3)
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
os.kill(os.getpid(), 9)
"""


@cpu_only
@pytest.mark.parametrize("own_pids", [False, pytest.param(True, marks=as_root)])
def test_a_death_is_seen_although_the_worker_has_forked(rank, tmp_path, own_pids):
    if rank.index != 0:
        return
    socket, name = str(tmp_path / "d"), uuid.uuid4().hex
    prefix = ["unshare", "--pid", "--fork", "--kill-child"] if own_pids else []
    source = f"socket, name = {socket!r}, {name!r}" + FORKS_AND_WAITS
    options = {"device": "cpu", "slot_bytes": 1 << 16, "policy": "mask", **PATIENT}
    with (
        daemon_at(socket, prefix=prefix),
        environment(EXPERTD_SOCKET=socket),
        start_python(source, tmp_path, stdin=subprocess.PIPE) as worker,
        expertd.Group(name, 0, 2, **options) as group,
    ):
        meet(group)
        assert group.masked().tolist() == [0, 1]
        assert eventually(lambda: worker.poll() == -signal.SIGKILL)
