"""A daemon that the ranks have started for themselves, as an operator meets it."""

import json
import os
import re
import signal
import subprocess
from unittest import mock

import pytest

import expertd
from expertd._library import NATIVE
from layers import decode_layer
from programs import eventually
from ranks import environment
from reference import Batch
from test_joining import assert_works

cpu_only = pytest.mark.only("cpu")


def expertctl(*words):
    command = [NATIVE / "bin" / "expertctl", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def status_at(socket):
    return json.loads(expertctl("--socket", socket, "status", "--json").stdout or "{}")


def end_supervisor(rank, socket, how):
    """Returns on all ranks once another answers."""
    rank.gather(None)
    if rank.index == 0:
        pid = status_at(socket)["pid"]
        os.kill(pid, how)
        assert eventually(lambda: status_at(socket).get("pid", pid) != pid)
    rank.gather(None)


@cpu_only
def test_a_group_outlasts_its_killed_supervisor(rank):
    roster = expertd.Roster.over(rank.world)
    with expertd.Group(roster, device="cpu", slot_bytes=1 << 20) as group:
        for _ in range(2):
            end_supervisor(rank, roster.daemon.socket, signal.SIGKILL)
            assert_works(rank, group)
        group.reset()
        assert_works(rank, group)


@cpu_only
def test_ranks_can_join_again_after_their_daemon_has_been_stopped(rank):
    roster = expertd.Roster.over(rank.world)
    group = expertd.Group(roster, device="cpu", slot_bytes=1 << 20)
    end_supervisor(rank, roster.daemon.socket, signal.SIGINT)
    with pytest.raises(expertd.Error):
        assert_works(rank, group)
    group.close()
    with expertd.Group(roster, device="cpu", slot_bytes=1 << 20) as group:
        assert_works(rank, group)


@cpu_only
@pytest.mark.skipif(os.path.exists("/run/expertd/expertd.sock"), reason="the node has a daemon")
def test_expertctl_finds_the_daemon_of_a_group(rank):
    with environment(EXPERTD_GROUP_NAME=f"team{rank.index}"):
        buffer, other = rank.new_buffer(), rank.join()
    decode_layer(buffer, Batch(rank))
    if rank.index == 0:
        listed = expertctl("why")
        assert listed.returncode == 2
        assert other.name in listed.stderr
        (name,) = re.findall(r"team0-decode-[0-9a-f]{8}-0", listed.stderr)
        found = expertctl("why", name)
        assert found.stdout == f'nothing holds up group "{name}"\n'
        socket = found.stderr.split()[-1]
        assert expertctl("--socket", socket, "why").stdout == found.stdout
        assert expertctl("drain").returncode == 3
    rank.gather(None)
    other.close()
    buffer.destroy()


@pytest.mark.parametrize(
    ("module", "script", "name"),
    [
        ("vllm.entrypoints.cli.main", "/site/vllm/entrypoints/cli/main.py", "vllm"),
        (None, "/site/sglang/__main__.py", "sglang"),
        (None, "/usr/bin/vllm", "vllm"),
        (None, "my \x1b model.py", "my-model"),
        (None, "-c", "python"),
    ],
)
def test_groups_are_named_after_the_program(module, script, name):
    main = mock.Mock(__spec__=module and mock.Mock())
    if module:
        main.__spec__.name = module
    with (
        environment(EXPERTD_GROUP_NAME=""),
        mock.patch("sys.argv", [script]),
        mock.patch.dict("sys.modules", __main__=main),
    ):
        assert expertd._settings.group_name() == name
