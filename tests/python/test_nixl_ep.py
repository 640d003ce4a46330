"""nixl_ep, called as vLLM calls it. On a GPU each worker keeps one CUDA graph throughout."""

import json
import os
import subprocess
import tempfile

import pytest
import torch
import torch.distributed as dist

import expertd
import nixl_ep
from crew import Failed
from elastic_worker import Worker
from expertd._library import NATIVE
from programs import daemon_at, eventually, run_python
from ranks import isolate
from reference import EXPERTS, HIDDEN, MAX_TOKENS, TOPK

cpu_only = pytest.mark.only("cpu")


class Fleet:
    """Ranks of one deployment. `hosts` has a letter for each rank's /tmp."""

    def __init__(self, crew, device, hosts=None, timeout_ms=None, **variables):
        self.crew, self._device, self._variables = crew, device, variables
        self._timeout_ms = timeout_ms
        # pytest's own folders can be too long for a socket's path.
        folders = {host: tempfile.TemporaryDirectory(dir="/tmp") for host in set(hosts or "")}
        self.hosts = [folders[host] for host in hosts or ""]
        self._seeds = iter(range(10, 1000))

    def launch(self, ranks, port, experts=EXPERTS):
        for rank in ranks:
            host = self.hosts[rank].name if self.hosts else None
            given = self._device, port, host, experts, self._timeout_ms
            self.crew.start(rank, Worker, *given, **self._variables)

    def found(self, size):
        self.port = self.crew.new_store()
        self.launch(range(size), self.port)
        self.crew.call(range(size), "connect", range(size))
        self.step(*range(size))

    def step(self, *ranks):
        for _ in range(2):
            absent = [rank for rank in range(3) if rank not in ranks]
            self.crew.call(ranks, "step", next(self._seeds), *absent)

    def stage(self, old, new, warm_up_steps=2):
        """The members serve on while the new ranks join and warm up."""
        port, size = self.crew.new_store(), max(*old, *new) + 1
        self.crew.call(old, "stage", new, port)
        self.step(*old)
        self.launch(new, port)
        self.crew.call(new, "connect", range(size))
        self.crew.call(new, "warm_up_alone", size, warm_up_steps)
        self.step(*old)

    def grow(self, old, new, **options):
        self.stage(old, new, **options)
        self.crew.call(old, "commit", new)
        self.step(*old, *new)

    def shrink(self, kept, removed):
        self.crew.call(kept, "do", "disconnect_ranks", removed)
        self.step(*kept)
        self.crew.stop(*removed)


def test_it_grows_shrinks_and_grows_again(crew, device):
    fleet = Fleet(crew, device)
    fleet.found(2)
    fleet.grow([0, 1], [2])
    fleet.shrink([0], [1, 2])
    fleet.grow([0], [1, 2])


@pytest.mark.kills
def test_it_serves_on_past_a_killed_worker_and_then_replaces_it(crew, device):
    fleet = Fleet(crew, device)
    fleet.found(3)
    crew.kill(0)
    fleet.step(1, 2)
    crew.call([1, 2], "recover", 0)
    fleet.step(1, 2)
    fleet.grow([1, 2], [0])


@cpu_only
@pytest.mark.parametrize(
    ("hosts", "founders", "node_ranks", "layouts"),
    [
        ("aab", 2, "2", [(2, 2), (2, 2), (2, 1)]),
        ("aab", 1, "2", [(2, 2), (2, 2), (2, 1)]),
        ("abb", 2, "2", [(2, 1), (2, 2), (2, 2)]),
        ("abc", 1, "1", [(3, 1), (3, 1), (3, 1)]),
        ("aba", 2, "", [(3, 1), (3, 1), (3, 1)]),
    ],
)
def test_it_grows_across_hosts(crew, device, hosts, founders, node_ranks, layouts):
    fleet = Fleet(crew, device, hosts, EXPERTD_NODE_RANKS=node_ranks)
    fleet.found(founders)
    fleet.grow(range(founders), range(founders, 3))
    assert crew.call(range(3), "layout") == layouts
    fleet.shrink([0, 1], [2])
    fleet.grow([0, 1], [2])
    crew.stop()
    assert eventually(lambda: not any(os.listdir(host.name) for host in fleet.hosts))


@cpu_only
def test_a_warm_up_does_not_reach_members_that_have_not_run_since_the_shrink(crew, device):
    """They still take the rank for present, and the new worker counts far beyond their step."""
    fleet = Fleet(crew, device)
    fleet.found(3)
    crew.call([0, 1], "do", "disconnect_ranks", [2])
    crew.stop(2)
    crew.call([0, 1], "stage", [2], fleet.port)
    fleet.launch([2], fleet.port)
    crew.call([2], "connect", range(3))
    crew.call([2], "warm_up_alone", 3, 8)
    fleet.step(0, 1)
    crew.call([0, 1], "commit", [2])
    fleet.step(0, 1, 2)


@cpu_only
def test_a_recovery_leaves_a_staged_rank_waiting_for_its_commit(crew, device):
    fleet = Fleet(crew, device)
    fleet.found(2)
    fleet.stage([0, 1], [2])
    crew.call([0, 1], "recover")
    fleet.step(0, 1)
    crew.call([0, 1], "commit", [2])
    fleet.step(0, 1, 2)


@cpu_only
def test_a_staged_rank_that_does_not_warm_up_comes_in_at_the_commit(crew, device):
    fleet = Fleet(crew, device)
    fleet.found(2)
    crew.call([0, 1], "stage", [2], fleet.port)
    fleet.launch([2], fleet.port)
    crew.call([2], "connect", range(3))
    crew.call([0, 1], "commit", [2])
    fleet.step(0, 1, 2)


@cpu_only
def test_a_retry_readmits_a_rank_that_was_only_slow(crew, device):
    fleet = Fleet(crew, device, timeout_ms=3000)
    fleet.found(3)
    fleet.step(0, 2)
    with pytest.raises(Failed, match="is masked"):
        fleet.step(1)
    with pytest.raises(Failed, match="clean_mask_buffer"):
        crew.call([0], "set_masks", [1], False)
    crew.call(range(3), "recover")
    fleet.step(0, 1, 2)


@cpu_only
@pytest.mark.parametrize("moment", ["expertd.Roster.invited", "expertd.Group.reset"])
@pytest.mark.kills
def test_members_serve_on_when_a_rank_is_killed_while_it_joins(crew, device, moment):
    fleet = Fleet(crew, device)
    fleet.found(2)
    fleet.launch([2], fleet.port)
    crew.call([2], "die_in", moment)
    if moment.endswith("invited"):
        crew.call([0, 1], "patch", "nixl_ep._membership.JOIN_SECONDS", 0.5)
    crew.begin([2], "connect", range(3))
    for warned in crew.call([0, 1], "connect", [2]):
        assert ("rank 2 stays masked" in "".join(warned)) == moment.endswith("invited")
    crew.kill(2)
    fleet.step(0, 1)
    # The store still has what the dead rank wrote.
    crew.call([0, 1], "do", "disconnect_ranks", [2])
    crew.call([0, 1], "patch", "nixl_ep._membership.JOIN_SECONDS", 30)
    crew.begin([0, 1], "connect", [2])
    fleet.launch([2], fleet.port)
    crew.begin([2], "connect", range(3))
    assert crew.end(range(3)) == [[]] * 3
    fleet.step(0, 1, 2)


@cpu_only
@pytest.mark.kills
def test_a_commit_goes_on_without_a_rank_that_was_killed_while_it_waited(crew, device):
    fleet = Fleet(crew, device)
    fleet.found(1)
    fleet.stage([0], [1, 2])
    crew.kill(1)
    crew.call([0], "commit", [1, 2])
    fleet.step(0, 2)


@cpu_only
@pytest.mark.parametrize(
    ("hosts", "experts", "words"),
    [
        ("aaa", 2 * EXPERTS, "`num_experts_per_rank` is 4 in the running group, and 8 on rank 2"),
        ("aab", EXPERTS, "laid out for one node; .* EXPERTD_NODE_RANKS"),
    ],
)
def test_a_rank_that_does_not_fit_is_told_why_and_so_are_the_members(
    crew, device, hosts, experts, words
):
    fleet = Fleet(crew, device, hosts)
    fleet.found(2)
    fleet.launch([2], fleet.port, experts)
    crew.begin([0, 1], "connect", [2])
    with pytest.raises(Failed, match=words):
        crew.call([2], "connect", range(3))
    assert [len(warned) for warned in crew.end([0, 1])] == [1, 1]
    fleet.step(0, 1)
    crew.stop()
    assert eventually(lambda: not any(os.listdir(host.name) for host in fleet.hosts))


@cpu_only
def test_founders_that_disagree_all_fail(crew, device):
    fleet, port = Fleet(crew, device), crew.new_store()
    fleet.launch([0], port)
    fleet.launch([1], port, 2 * EXPERTS)
    with pytest.raises(Failed, match=r"(?s)(`num_experts_per_rank` is 4 on rank 0.*){2}"):
        crew.call([0, 1], "connect", [0, 1])
    crew.stop(1)
    fleet.launch([2], port)
    with pytest.raises(Failed, match=r"(?s)(numbered from 0 without a gap.*){2}"):
        crew.call([0, 2], "connect", [0, 2])


@cpu_only
def test_a_rank_that_starts_absent_is_no_fault(crew, device):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = f"{folder}/expertd.sock"

        def ask(*words):
            command = [NATIVE / "bin" / "expertctl", *words, f"--socket={socket}", "--json"]
            return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

        with daemon_at(socket):
            fleet = Fleet(crew, device, EXPERTD_SOCKET=socket)
            fleet.found(2)
            assert ask("health", "--groups")["healthy"]
            assert ask("status")["groups"][0]["ranks"][2]["state"] == "RANK_STATE_MISSING"
            fleet.grow([0, 1], [2])
            assert ask("health", "--groups")["healthy"]
            assert int(ask("status")["groups"][0]["events"]["masks"]) == 0
            crew.stop()


def check_bad_calls(folder):
    isolate(folder)
    x, ids = torch.ones(2, HIDDEN).bfloat16(), torch.zeros(2, TOPK).long()
    size = nixl_ep.Buffer.get_rdma_size_hint(MAX_TOKENS, HIDDEN, 3, EXPERTS)
    buffer = nixl_ep.Buffer()

    def refused(words, call, *arguments, **options):
        with pytest.raises((expertd.Error, NotImplementedError), match=words):
            call(*arguments, **options)

    refused("`low_latency_mode=False`", nixl_ep.Buffer, low_latency_mode=False)
    refused("`rank`", nixl_ep.Buffer, rank=-1)
    refused("`timeout_ms`", nixl_ep.Buffer, timeout_ms=0)
    refused("update_memory_buffers first", buffer.connect_ranks, [0])
    refused("`num_ranks`", nixl_ep.Buffer(rank=3).update_memory_buffers, 3, 4, size)
    refused("`num_experts_per_rank`", buffer.update_memory_buffers, 3, 0, size)
    refused("`num_rdma_bytes`", buffer.update_memory_buffers, 3, 4, 1.5)
    buffer.update_memory_buffers(3, 4, size)
    refused("only once", buffer.update_memory_buffers, 3, 4, size)
    refused("connect_ranks first", buffer.dispatch, x, ids, MAX_TOKENS)
    refused("`tcp_store_group`", buffer.connect_ranks, [0])
    buffer.set_tcp_store_group(dist.HashStore())
    for wrong in ([], [3], ["0"], None):
        refused("`remote_ranks`", buffer.connect_ranks, wrong)
    buffer.connect_ranks([0])
    refused("not connected peers", buffer.disconnect_ranks, [1])
    refused("not connected peers", buffer.disconnect_ranks, [0])
    refused("mask itself", buffer.update_mask_buffer, 0, True)
    refused("not connected", buffer.update_mask_buffer, 1, False)
    refused("`rank_to_mask`", buffer.update_mask_buffer, 3, True)
    refused("`mask_status`", buffer.query_mask_buffer, torch.zeros(2).int())
    refused("`mask_status`", buffer.query_mask_buffer, None)
    for wrong in (0, 6, 16, "4"):
        refused("`num_experts`", buffer.dispatch, x, ids, MAX_TOKENS, wrong)
    refused("get_rdma_size_hint gives", buffer.dispatch, x, ids, 100 * MAX_TOKENS)
    refused("`handle`", buffer.combine, x, ids, ids.float(), ())

    # None of that has spoilt it.
    buffer.update_mask_buffer(1, True)
    buffer.barrier()
    _, counts, handle, _, _ = buffer.dispatch(x, ids, MAX_TOKENS, use_fp8=False)
    assert counts.tolist() == [2, 0, 0, 0]
    rows = buffer.get_next_combine_buffer(handle).fill_(2)
    assert (buffer.combine(rows, ids, torch.ones(2, TOPK), handle, zero_copy=True)[0] == 8).all()
    buffer.destroy()
    refused("destroyed", buffer.dispatch, x, ids, MAX_TOKENS)


def test_bad_calls_are_refused(tmp_path):
    source = f"import test_nixl_ep; test_nixl_ep.check_bad_calls({str(tmp_path)!r})"
    done = run_python(f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''\n{source}", tmp_path)
    assert done.returncode == 0, done.stderr
