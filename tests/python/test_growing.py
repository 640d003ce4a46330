"""Groups that start with ranks absent, through expertd.Group and shared daemons."""

import contextlib
import signal
import subprocess
import tempfile
import types
from pathlib import Path

import pytest
import torch

import expertd
from crew import Failed
from expertd._library import NATIVE
from programs import eventually
from ranks import RANKS
from reference import Batch
from test_recovery import assert_layer

cpu_only = pytest.mark.only("cpu")


class Member:
    def __init__(self, rank, device):
        self.rank = types.SimpleNamespace(index=rank, device=torch.device(device))
        self.group = None

    def join(self, **options):
        options = {"slot_bytes": 1 << 20, "policy": "mask", "initial_ranks": 2, **options}
        self.group = expertd.Group(
            "growing", self.rank.index, RANKS, device=self.rank.device, **options
        )

    def step(self, *absent):
        """Every layout, and so both protocols."""
        assert_layer(self.group, Batch(self.rank), *absent)

    def do(self, method, *arguments, **options):
        return getattr(self.group, method)(*arguments, **options)


class Supervisor:
    """A daemon whose engines outlast it."""

    def __init__(self, folder):
        self.socket, secret = f"{folder}/expertd.sock", Path(folder, "secret")
        secret.touch(0o600)
        secret.write_text("what all these daemons know" * 2)
        self._flags = ["--peer-listen=127.0.0.1:0", f"--peer-secret-file={secret}"]
        self._start()

    def _start(self):
        command = [NATIVE / "bin" / "expertd", f"--socket={self.socket}", "--log-level=warning"]
        self._process = subprocess.Popen([*command, *self._flags])
        self.address = expertd.Roster.named("", 0, 1, socket=self.socket).daemon.peer_address()

    def restart(self):
        self.stop(signal.SIGKILL)
        self._start()

    def stop(self, how=signal.SIGINT):
        self._process.send_signal(how)
        self._process.wait()


@pytest.fixture
def launch(crew, device):
    """Starts a worker for each letter of `hosts`, and returns the daemon of each."""
    with contextlib.ExitStack() as stack:

        def launch(hosts):
            daemons = {}
            for host in sorted(set(hosts)):
                # pytest's own folders can be too long for a socket's path.
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
                daemons[host] = Supervisor(folder)
                stack.callback(daemons[host].stop)
            for rank, host in enumerate(hosts):
                crew.start(rank, Member, device, EXPERTD_SOCKET=daemons[host].socket)
            stack.callback(crew.stop)
            return [daemons[host] for host in hosts]

        yield launch


def await_waiting(crew, ranks):
    assert eventually(lambda: crew.call(ranks, "do", "waiting") == [1] * len(ranks))


@pytest.mark.parametrize("placement", ["inline", "daemon"])
def test_a_rank_that_comes_before_the_founders_waits_for_their_reset(crew, launch, placement):
    launch("aaa")
    crew.begin([2], "join", placement=placement)
    crew.call([0, 1], "join", placement=placement)
    crew.call([0, 1], "step", 2)
    await_waiting(crew, [0, 1])
    crew.call([0, 1], "do", "reset")
    crew.end([2])
    crew.call(range(3), "step")


@cpu_only
@pytest.mark.parametrize("hosts", ["aaa", "aab", "abb"])
def test_a_rank_stands_by_through_resets_and_new_supervisors(crew, launch, hosts):
    daemons = launch(hosts)
    options = {} if hosts == "aaa" else {"rendezvous": daemons[0].address, "node_ranks": 2}
    crew.begin([2], "join", standby=True, **options)
    crew.call([0, 1], "join", **options)
    crew.end([2])
    for _ in range(2):
        crew.call([2], "step", 0, 1)
        crew.call([0, 1], "do", "reset")
        crew.call([0, 1], "step", 2)
        for daemon in set(daemons):
            daemon.restart()
    crew.call([2], "step", 0, 1)
    crew.begin([2], "do", "reset", 60)
    await_waiting(crew, [0, 1])
    crew.call([0, 1], "do", "admit", [], 60)
    crew.call([0, 1], "step", 2)
    crew.call([0, 1], "do", "admit", [2], 60)
    crew.end([2])
    crew.call(range(3), "step")
    daemons[0].restart()
    crew.call(range(3), "step")
    crew.call(range(3), "do", "reset")
    crew.call(range(3), "step")


@cpu_only
def test_a_rank_joins_where_it_was_placed(crew, launch):
    options = {"rendezvous": launch("abb")[0].address, "initial_ranks": 1, "node_ranks": 2}
    with pytest.raises(Failed, match="`node_ranks` is 65535"):
        crew.call([0], "join", **{**options, "node_ranks": 65535})
    crew.call([0], "join", **options)
    with pytest.raises(Failed, match=r"rank 1 of .* must join on node .*, where `node_ranks`"):
        crew.call([1], "join", **options)
    crew.call([2], "join", standby=True, **options)
    crew.begin([2], "do", "reset")
    crew.call([0], "do", "admit", [2], 60)
    crew.end([2])
    crew.call([0, 2], "step", 1)


@cpu_only
def test_bad_terms_are_refused(crew, launch):
    launch("aaa")
    for words, options in [
        ("`initial_ranks` is 4", {"initial_ranks": 4}),
        ("`initial_ranks` needs the policy mask", {"policy": "fail"}),
        ("`standby` needs the policy mask", {"policy": "fail", "initial_ranks": 0, "standby": 1}),
        ("without a `rendezvous`", {"node_ranks": 2}),
        ("rank 1 has not joined", {"timeout": 0.5}),
    ]:
        with pytest.raises(Failed, match=words):
            crew.call([0], "join", **options)
    crew.call([0, 1], "join")
    with pytest.raises(Failed, match="disagree on `slot_bytes`"):
        crew.call([2], "join", slot_bytes=2 << 20)
    for wrong in ([3], 2, ["2"]):
        with pytest.raises(Failed, match="ArgumentError: `ranks`"):
            crew.call([0], "do", "admit", wrong)
    crew.call([0, 1], "step", 2)
