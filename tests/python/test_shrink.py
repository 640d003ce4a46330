"""deep_ep's `enable_shrink`, driven as vLLM's fault tolerance drives it."""

import contextlib
import pickle
import signal
import subprocess
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import deep_ep
import expertd
from layers import decode_layer, prefill_layer
from programs import start_python
from ranks import RANKS, environment
from reference import EXPERTS, HIDDEN, Batch, assert_close

cpu_only = pytest.mark.only("cpu")


def mask_of(buffer, device):
    # vLLM makes it in inference mode, and asks outside that mode after a fault.
    with torch.inference_mode():
        status = torch.full((buffer.group_size,), 7, dtype=torch.int32, device=device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def clean(buffer):
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()


def assert_layer(buffer, batch, *lost):
    for hook in (False, True):
        out = decode_layer(buffer, batch, return_recv_hook=hook)
        assert_close(out, batch.without(*lost).layer_output())
    assert mask_of(buffer, batch.device) == [int(peer in lost) for peer in range(RANKS)]


def test_a_retry_readmits_a_rank_that_was_only_slow(rank):
    with environment(EXPERTD_TIMEOUT="5"):
        buffer, batch = rank.new_buffer(enable_shrink=True), Batch(rank)
        assert mask_of(buffer, rank.device) == [0] * RANKS
        assert_layer(buffer, batch)
    if rank.index != 1:
        assert_layer(buffer, batch, 1)
    rank.gather(None)
    if rank.index == 1:
        with contextlib.suppress(expertd.Error):
            decode_layer(buffer, batch, return_recv_hook=True)
        assert mask_of(buffer, rank.device)[1] == 1
    clean(buffer)
    assert mask_of(buffer, rank.device) == [0] * RANKS
    assert_layer(buffer, Batch(rank, 1))
    rank.gather(None)
    buffer.destroy()


@cpu_only
def test_a_hung_rank_is_masked_again_and_then_left_out_of_a_smaller_buffer(rank):
    buffer, batch = rank.new_buffer(enable_shrink=True), Batch(rank)
    pair = dist.new_group([0, 1])
    assert_layer(buffer, batch)
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    rank.gather(None)
    if rank.index != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        assert mask_of(buffer, rank.device) == [0, 0, 1]
        with mock.patch("deep_ep._masks.READMISSION_SECONDS", 0.2):
            clean(buffer)
        buffer.low_latency_update_mask_buffer(2, True)
        buffer.low_latency_update_mask_buffer(0, False)
        with pytest.raises(expertd.Error, match="low_latency_clean_mask_buffer"):
            buffer.low_latency_update_mask_buffer(2, False)
        assert_layer(buffer, batch, 2)
    rank.gather(None)
    buffer.destroy()
    if rank.index != 2:
        smaller = deep_ep.Buffer(pair, 0, 16 << 20, True, enable_shrink=True)
        ids, weights = batch.ids.clamp(min=0), torch.ones_like(batch.weights)
        rows, _, handle, _, _ = smaller.low_latency_dispatch(
            batch.x, ids, 32, EXPERTS, use_fp8=False
        )
        assert rows.shape == (EXPERTS // 2, 2 * 32, HIDDEN)
        assert_close(
            smaller.low_latency_combine(rows, ids, weights, handle)[0], 4 * batch.x.float()
        )
        smaller.destroy()


# The last rank, in a process that may die. It meets the others by way of its standard streams.
MORTAL_RANK = """
import pickle, sys, types, deep_ep, layers, reference
def allgather(mine):
    pickle.dump(mine, sys.stdout.buffer)
    sys.stdout.flush()
    return pickle.load(sys.stdin.buffer)
comm = types.SimpleNamespace(Get_rank=lambda: 2, allgather=allgather)
buffer = deep_ep.Buffer(None, 0, 16 << 20, True, enable_shrink=True, comm=comm)
batch = reference.Batch(types.SimpleNamespace(index=2, device="cpu"))
for hook in (False, True):
    layers.decode_layer(buffer, batch, return_recv_hook=hook)
sys.stdin.read()
"""


@cpu_only
@pytest.mark.parametrize("parks", [False, True])
def test_the_others_scale_down_past_a_killed_worker(rank, tmp_path, parks):
    """If rank 1 `parks`, it has heard of the death in another way, and stops a step early."""
    pair = dist.new_group([0, 1])
    if rank.index == 2:
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    settings = {"EXPERTD_TIMEOUT": "600", "EXPERTD_REGROUP": "" if parks else "600"}
    source = f"import os; os.environ.update({settings}){MORTAL_RANK}"
    mortal = start_python(source, tmp_path, **pipes) if rank.index == 0 else None

    def allgather(mine):
        values = [None, None]
        dist.all_gather_object(values, (mine, mortal and pickle.load(mortal.stdout)), pair)
        everyone = [values[0][0], values[1][0], values[0][1]]
        if mortal:
            pickle.dump(everyone, mortal.stdin)
            mortal.stdin.flush()
        return everyone

    comm = types.SimpleNamespace(Get_rank=lambda: rank.index, allgather=allgather)
    buffer, batch = (
        deep_ep.Buffer(None, 0, 16 << 20, True, enable_shrink=True, comm=comm),
        Batch(rank),
    )
    with environment(**settings):
        assert_layer(buffer, batch)
    dist.barrier(pair)
    if mortal:
        with mortal:
            mortal.kill()
        assert mortal.returncode == -signal.SIGKILL
    if not parks:
        assert_layer(buffer, batch, 2)
    elif rank.index == 0:
        assert_layer(buffer, batch, 1, 2)
    dist.barrier(pair)
    clean(buffer)
    buffer.low_latency_update_mask_buffer(2, True)
    assert_layer(buffer, Batch(rank, 1), 2)
    dist.barrier(pair)
    buffer.destroy()


@cpu_only
def test_bad_mask_calls_are_refused(rank):
    buffer = rank.new_buffer(enable_shrink=True)
    for words, call in [
        ("`rank_to_mask`", lambda: buffer.low_latency_update_mask_buffer(RANKS, True)),
        ("first low-latency dispatch", lambda: buffer.low_latency_update_mask_buffer(1, True)),
        ("`mask_status`", lambda: buffer.low_latency_query_mask_buffer(torch.zeros(RANKS))),
    ]:
        with pytest.raises(expertd.Error, match=words):
            call()
    buffer.low_latency_update_mask_buffer(1, False)
    clean(buffer)
    buffer.destroy()
