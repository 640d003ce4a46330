"""Groups that span daemons. A "host" here is a /tmp of its own, and the network is loopback."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import deep_ep
import expertd
from expertd import _hosts
from layers import decode_layer, dispatch, expert_layer, prefill_layer, token_layer
from programs import daemon_at, eventually
from ranks import RANKS, environment
from reference import EXPERTS, HIDDEN, MAX_TOKENS, Batch, assert_close, assert_same

cpu_only = pytest.mark.only("cpu")


@contextlib.contextmanager
def folder_of(rank, hosts):
    """Yields the folder of this rank's host, and whether the rank is the host's first."""
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as mine:
        first = hosts.index(hosts[rank.index])
        yield rank.gather(mine)[first], first == rank.index
        rank.gather(None)


@contextlib.contextmanager
def private_daemons(rank, hosts):
    with (
        folder_of(rank, hosts) as (folder, _),
        mock.patch("expertd._daemon.PRIVATE_PARENT", folder),
        environment(GLOO_SOCKET_IFNAME="lo"),
    ):
        yield Path(folder)
        assert eventually(lambda: not os.listdir(folder))


@contextlib.contextmanager
def shared_daemons(rank, hosts, listens=True):
    with folder_of(rank, hosts) as (folder, first), contextlib.ExitStack() as stack:
        socket, secret = f"{folder}/expertd.sock", Path(folder, "secret")
        if first:
            secret.touch(0o600)
            secret.write_text("what all these daemons know" * 2)
            flags = ["--peer-listen=127.0.0.1:0", f"--peer-secret-file={secret}"]
            stack.enter_context(daemon_at(socket, *(flags if listens else [])))
        with environment(EXPERTD_SOCKET=socket):
            yield
        rank.gather(None)


@pytest.mark.parametrize("hosts", ["aab", "abc"])
def test_deep_ep_spans_hosts_with_private_daemons(rank, hosts):
    config = deep_ep.Buffer.get_dispatch_config(RANKS)
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, RANKS, EXPERTS)
    with private_daemons(rank, hosts) as folder:
        buffer, batch = (
            rank.new_buffer(config.get_nvl_buffer_size_hint(256, RANKS), hint),
            Batch(rank),
        )
        (secret,) = folder.glob("*/secret")
        assert stat.S_IMODE(secret.stat().st_mode) == 0o600
        assert len(set(rank.gather(secret.read_text()))) == 1

        in_rank = batch.in_rank(rank.index)
        by_host = [
            in_rank[:, [h == host for h in hosts]].any(1).sum() for host in sorted(set(hosts))
        ]
        for _ in range(2):
            by_node = buffer.get_dispatch_layout(batch.ids, EXPERTS)[1]
            assert_same(by_node, torch.stack(by_host).int())
            rows = dispatch(buffer, batch, num_tokens_per_rdma_rank=by_node)[0]
            assert_same(rows, batch.delivered(batch.all_x))
        assert_close(prefill_layer(buffer, batch), batch.layer_output())
        for hook in (False, True):
            assert_close(decode_layer(buffer, batch, return_recv_hook=hook), batch.layer_output())
        assert [group.nodes for group in buffer._windows.groups] == [len(by_host)]
        buffer.destroy()


def probed(rank, others):
    """A batch of `others` tokens, and behind them four that are the same on every rank."""
    batch, probe = (
        Batch(rank, tokens=[others] * RANKS, topk=8),
        Batch(rank, 9, (4,) * RANKS, topk=8),
    )
    for name in ("x", "ids", "weights"):
        same = getattr(probe, f"all_{name}")[0].to(rank.device)
        setattr(batch, name, torch.cat([getattr(batch, name), same]))
    return batch


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_a_tokens_bits_depend_on_neither_its_rank_nor_its_batch(rank, hosts):
    def hooked_layer(buffer, batch):
        return decode_layer(buffer, batch, return_recv_hook=True)

    with private_daemons(rank, hosts):
        buffer = rank.new_buffer()
        for layers in ([prefill_layer], [decode_layer, hooked_layer]):
            batches = probed(rank, 0), probed(rank, 18 + rank.index)
            sums = [layer(buffer, batch)[-4:].cpu() for layer in layers for batch in batches]
            first = rank.gather(sums[0])[0]
            for each in sums:
                assert_same(each, first)
        buffer.destroy()


@pytest.mark.parametrize("lost", [1, 2])
def test_a_masked_rank_costs_the_others_of_its_host_no_rows(rank, lost):
    with private_daemons(rank, "abb"):
        buffer, batch = rank.new_buffer(enable_shrink=True), Batch(rank)
        assert_close(decode_layer(buffer, batch), batch.layer_output())
        rank.gather(None)
        if rank.index != lost:
            buffer.low_latency_update_mask_buffer(lost, True)
            for hook in (False, True):
                out = decode_layer(buffer, batch, return_recv_hook=hook)
                assert_close(out, batch.without(lost).layer_output())
            mask = torch.empty(RANKS, dtype=torch.int32, device=rank.device)
            buffer.low_latency_query_mask_buffer(mask)
            assert mask.nonzero().tolist() == [[lost]]
        rank.gather(None)
        buffer.destroy()


@cpu_only
def test_the_size_hint_bounds_a_window_that_spans_hosts_and_masks(rank):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(256, 4096, RANKS, EXPERTS)
    with private_daemons(rank, "abb"):
        buffer, batch = rank.new_buffer(0, hint, enable_shrink=True), Batch(rank, hidden=4096)
        assert_close(decode_layer(buffer, batch, 256), batch.layer_output())
        control_and_rounding = 4 << 20
        assert hint / 2 < buffer._windows.groups[0].window_bytes < hint + control_and_rounding
        buffer.destroy()


@cpu_only
def test_shared_daemons_tell_their_addresses(rank):
    batch = Batch(rank, tokens=(700, 3, 300), hidden=2048)
    with shared_daemons(rank, "abb"):
        roster = expertd.Roster.over(rank.world)
        assert roster.node_sizes == (1, 2) and roster.rendezvous.startswith("127.0.0.1:")
        with expertd.Group(roster, device="cpu", slot_bytes=1 << 20) as group:
            assert (group.nodes, group.transport) == (2, "fabric") and group.transport_reason
            assert (group.first_local_rank, group.local_ranks) == [(0, 1), (1, 2)][rank.index > 0]
            assert_close(token_layer(group, batch)[1], batch.layer_output())

        options = {"device": "cpu", "slot_bytes": 1 << 20, "rendezvous": roster.rendezvous}
        with expertd.Group("by-name", rank.index, RANKS, transport="fabric", **options) as group:
            batch = Batch(rank)
            assert_close(expert_layer(group, batch)[1], batch.layer_output())


@cpu_only
def test_every_rank_hears_of_a_daemon_that_does_not_listen(rank):
    with (
        shared_daemons(rank, "aab", listens=rank.index < 2),
        pytest.raises(expertd.Error, match=r"does not listen .* --peer-listen"),
    ):
        rank.join()


@cpu_only
def test_one_node_has_no_transport(rank):
    group = rank.group
    assert (group.nodes, group.local_ranks, group.transport) == (1, RANKS, "")


def test_a_private_daemon_listens_where_it_is_told_or_where_gloo_does():
    with environment(GLOO_SOCKET_IFNAME="lo,other", EXPERTD_PEER_HOST=""):
        assert _hosts.peer_host(others_are_remote=False) == "127.0.0.1"
        with pytest.raises(expertd.Error, match=r"lo has the address 127.0.0.1; set EXPERTD_PEER"):
            _hosts.peer_host(others_are_remote=True)
    for given, taken in [("192.0.2.7", "192.0.2.7"), ("2001:db8::7", "[2001:db8::7]")]:
        with environment(GLOO_SOCKET_IFNAME="lo", EXPERTD_PEER_HOST=given):
            assert _hosts.peer_host(others_are_remote=True) == taken
    with (
        environment(GLOO_SOCKET_IFNAME="absent0", EXPERTD_PEER_HOST=""),
        pytest.raises(expertd.Error, match="absent0 has no address"),
    ):
        _hosts.peer_host(others_are_remote=False)
