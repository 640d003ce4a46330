"""Which daemon the ranks get, and how long things last."""

import contextlib
import os
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch

import expertd
from programs import daemon_at, eventually, run_python
from ranks import RANKS, environment
from reference import EXPERTS, Batch, assert_close

cpu_only = pytest.mark.only("cpu")


@pytest.fixture
def socket():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"{folder}/expertd.sock"


def assert_works(rank, group):
    batch = Batch(rank)
    got = group.dispatch(batch.x, batch.ids, EXPERTS)
    assert_close(group.combine(got.x, got.handle).x, batch.sum_of_copies())


@cpu_only
def test_ranks_share_a_private_daemon_until_the_last_is_done(rank):
    roster = expertd.Roster.over(rank.world)
    path = roster.daemon.socket
    assert rank.gather(path) == [path] * RANKS
    if rank.index == RANKS - 1:
        time.sleep(0.3)
        assert os.path.exists(path)
    del roster
    assert eventually(lambda: not Path(path).parents[1].exists())


@pytest.mark.parametrize("planted", ["link", "file", "open folder"])
def test_no_private_daemon_starts_where_another_user_could_have_been(tmp_path, planted):
    folder = tmp_path / "private"
    if planted == "link":
        folder.symlink_to(tmp_path)
    elif planted == "file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777)
    with pytest.raises(expertd.Error, match="another user could put a daemon there; remove it"):
        expertd._daemon._hold(str(folder))


@cpu_only
def test_ranks_join_by_name_again_and_again(rank):
    name = rank.gather(uuid.uuid4().hex)[0]
    for _ in range(3):
        with expertd.Group(name, rank.index, RANKS, device="cpu", slot_bytes=1 << 20) as group:
            assert (group.name, group.rank, group.ranks) == (name, rank.index, RANKS)
            assert_works(rank, group)


@cpu_only
def test_a_named_daemon_is_waited_for(rank, socket):
    with environment(EXPERTD_SOCKET=socket), contextlib.ExitStack() as stack:
        if rank.index == 0:
            time.sleep(0.3)
            stack.enter_context(daemon_at(socket))
        roster = expertd.Roster.named("late", rank.index, RANKS)
        assert roster.daemon.socket == socket
        with expertd.Group(roster, device="cpu", slot_bytes=1 << 20) as group:
            assert_works(rank, group)
        with environment(EXPERTD_SOCKET=""), mock.patch("expertd._daemon.DEFAULT_SOCKET", socket):
            assert expertd.Roster.over(rank.world).daemon.socket == socket


@cpu_only
def test_every_rank_hears_of_one_ranks_missing_daemon(rank, socket):
    variables = {"EXPERTD_SOCKET": socket, "EXPERTD_TIMEOUT": "0.2"} if rank.index == 1 else {}
    with environment(**variables), pytest.raises(expertd.Error, match=f"no daemon .* {socket}"):
        rank.join()


@cpu_only
def test_private_and_shared_daemons_do_not_mix(rank, socket):
    with contextlib.ExitStack() as stack:
        if rank.index == 2:
            stack.enter_context(daemon_at(socket))
            stack.enter_context(environment(EXPERTD_SOCKET=socket))
        with pytest.raises(expertd.Error, match=f"rank 2 the daemon at {socket}"):
            rank.join()


@cpu_only
def test_bad_settings_are_refused(rank):
    for name, value in [
        ("EXPERTD_TIMEOUT", "soon"),
        ("EXPERTD_WATCH", "no"),
        ("EXPERTD_GROUP_NAME", "x" * 65),
    ]:
        with environment(**{name: value}), pytest.raises(expertd.ArgumentError, match=name):
            rank.join()
    for name, value in [
        ("timeout", 0),
        ("placement", "here"),
        ("heap_bytes", -1),
        ("rank", 0),
        ("policy", "hope"),
        ("regroup", -1),
        ("regroup", 1),
    ]:
        with pytest.raises(expertd.ArgumentError, match=name):
            rank.join(**{name: value})


def is_in_a_window(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:expertd-window" in line
    return False


def test_a_window_tensor_outlives_close(rank):
    with rank.join(heap_bytes=1 << 20) as group:
        tensor = group.empty((4, 8), torch.float32).fill_(2)
    assert tensor.sum() == 64
    address = tensor.data_ptr()
    assert rank.device.type == "cuda" or is_in_a_window(address)
    del tensor
    assert not is_in_a_window(address)


def test_importing_starts_nothing_and_exiting_ends_everything(tmp_path):
    source = f"""
import glob, threading, deep_ep, expertd
assert "libexpertd" not in open("/proc/self/maps").read()
assert threading.active_count() == 1
assert not any(open(path).read() for path in glob.glob("/proc/self/task/*/children"))
roster = expertd.Roster.named({str(tmp_path)!r}, 0, 1)
group = expertd.Group(roster, device="cpu")
print(roster.daemon.socket, flush=True)
"""
    ended = run_python(source, tmp_path)
    assert ended.returncode == 0, ended.stderr
    folder = Path(ended.stdout.strip()).parents[1]
    assert folder.match("/tmp/expertd-*")
    assert eventually(lambda: not folder.exists())
