"""A deep_ep.Buffer as a whole: its memory, its life, and the ways that servers drive it."""

import importlib
import inspect
import os
import threading
import types
from unittest import mock

import pytest
import torch

import deep_ep
import expertd
from layers import decode_dispatch, decode_layer, dispatch, prefill_layer
from programs import eventually, run_python
from ranks import RANKS, environment
from reference import EXPERTS, HIDDEN, MAX_TOKENS, Batch, assert_close, assert_same

pytestmark = pytest.mark.crowds
cpu_only = pytest.mark.only("cpu")


def hinted_buffer(rank, max_tokens=MAX_TOKENS):
    config = deep_ep.Buffer.get_dispatch_config(RANKS)
    return rank.new_buffer(
        config.get_nvl_buffer_size_hint(2 * HIDDEN, RANKS),
        deep_ep.Buffer.get_low_latency_rdma_size_hint(max_tokens, HIDDEN, RANKS, EXPERTS),
    )


@pytest.mark.parametrize(
    ("first", "placement"), [("prefill", "inline"), ("decode", "inline"), ("prefill", "daemon")]
)
def test_prefill_and_decode_alternate_in_one_window(rank, first, placement):
    with environment(EXPERTD_PLACEMENT=placement):
        buffer = hinted_buffer(rank)
        for seed in range(4):
            batch = Batch(rank, seed)
            if (seed % 2 == 0) == (first == "prefill"):
                out = prefill_layer(buffer, batch)
            else:
                buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, EXPERTS)
                out = decode_layer(buffer, batch, return_recv_hook=True)
            assert_close(out, batch.layer_output())
    assert [group.placement for group in buffer._windows.groups] == [placement]
    buffer.destroy()


@pytest.mark.parametrize("destroys", [False, True])
def test_handles_outlive_their_buffer(rank, destroys):
    old, batch = rank.new_buffer(), Batch(rank)
    rows, ids, weights, _, handle, _ = dispatch(old, batch)
    by_expert, _, decode_handle, _, _ = decode_dispatch(old, batch)
    if destroys:
        old.destroy()
    new = rank.new_buffer(prefill_bytes=8 << 20)
    out = new.combine(batch.run_experts_by_token(rows, ids, weights), handle)[0]
    assert_close(out, batch.layer_output())
    assert_same(new.dispatch(batch.x, handle)[0], rows)
    outputs = batch.run_experts(by_expert)
    out = new.low_latency_combine(outputs, batch.ids, batch.weights, decode_handle)[0]
    assert_close(out, batch.layer_output())
    new.destroy()
    old.destroy()


@cpu_only
def test_a_handle_of_the_same_processes_in_another_order_is_refused(rank):
    def allgather(mine):
        return rank.gather(mine)[::-1]

    comm = types.SimpleNamespace(Get_rank=lambda: RANKS - 1 - rank.index, allgather=allgather)
    rows, _, _, _, handle, _ = dispatch(rank.buffer, Batch(rank))
    with pytest.raises(ValueError, match=r"`handle`.* same ranks"):
        deep_ep.Buffer(None, 4 << 20, comm=comm).combine(rows, handle)


def test_tensors_that_require_gradients_are_taken(rank):
    buffer, batch = rank.buffer, Batch(rank)
    batch.x.requires_grad_(), batch.weights.requires_grad_()
    for worst in (0, RANKS * MAX_TOKENS):
        rows, _, weights, _, handle, _ = dispatch(buffer, batch, num_worst_tokens=worst)
        assert not buffer.dispatch(batch.x, handle)[0].requires_grad
        out, _, _ = buffer.combine(rows.requires_grad_(), handle, weights.requires_grad_(), batch.x)
        assert_close(out, batch.sum_of_copies() + batch.all_x[rank.index])
    assert_close(decode_layer(buffer, batch), batch.layer_output())
    rows, _, _, handle, _ = rank.elastic.dispatch(batch.x, batch.ids, batch.weights, None, EXPERTS)
    assert_close(rank.elastic.combine(rows.requires_grad_(), handle)[0], batch.sum_of_copies())


@cpu_only
def test_decode_takes_what_its_shape_needs_and_destroy_frees_it(rank):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, RANKS, 192)
    buffer = rank.new_buffer(1 << 30, hint)
    batch = Batch(rank, tokens=(1, 1, 1), hidden=7168, experts=192, topk=8)
    decode_dispatch(buffer, batch, 128)
    (group,) = buffer._windows.groups
    assert group.window_bytes < hint / 3.5
    folder = os.path.dirname(buffer._windows._roster.daemon.socket)
    buffer.destroy()
    assert eventually(lambda: not os.path.exists(folder))
    with pytest.raises(expertd.Error, match="destroyed"):
        decode_dispatch(buffer, batch, 128)


def test_two_threads_take_turns_with_a_live_handle_each(rank):
    buffer, batches, outs = rank.buffer, [Batch(rank, seed) for seed in range(2)], [None, None]
    turns = [threading.Semaphore(1), threading.Semaphore(0)]
    on_gpu = rank.device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize()

    def work(index):
        def give_way():
            turns[1 - index].release()
            assert turns[index].acquire(timeout=30)

        if on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream())
        batch = batches[index]
        assert turns[index].acquire(timeout=30)
        rows, _, handle, _, hook = decode_dispatch(buffer, batch, return_recv_hook=True)
        give_way()
        hook()
        out, _, hook = buffer.low_latency_combine(
            batch.run_experts(rows), batch.ids, batch.weights, handle, return_recv_hook=True
        )
        give_way()
        hook()
        outs[index] = out.cpu()
        turns[1 - index].release()

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for batch, out in zip(batches, outs, strict=True):
        assert_close(out, batch.layer_output())


def test_zeroing_the_raw_buffer_is_harmless(rank):
    buffer, batch = rank.buffer, Batch(rank)
    decode_layer(buffer, batch)
    raw = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
    assert raw.shape == (buffer.num_rdma_bytes,)
    raw.zero_()
    assert buffer.get_local_buffer_tensor(torch.float32, torch.Size((2, 3)), 16).shape == (2, 3)
    with pytest.raises(ValueError, match="`size`"):
        buffer.get_local_buffer_tensor(torch.float32, torch.Size((buffer.num_nvl_bytes,)))
    assert_close(decode_layer(buffer, batch), batch.layer_output())


@cpu_only
def test_the_constructor_takes_hints_and_an_mpi_communicator(rank):
    comm = types.SimpleNamespace(Get_rank=lambda: rank.index, allgather=rank.gather)
    buffer = deep_ep.Buffer(
        None, 4 << 20, num_qps_per_rank=1, allow_mnnvl=True, use_fabric=True, comm=comm
    )
    assert (buffer.rank, buffer.group_size, buffer.low_latency_mode) == (rank.index, RANKS, False)
    batch = Batch(rank)
    assert_close(prefill_layer(buffer, batch), batch.layer_output())
    with pytest.raises(ValueError, match="low_latency_mode"):
        decode_dispatch(buffer, batch)
    with pytest.raises(ValueError, match="enable_shrink"):
        buffer.low_latency_clean_mask_buffer()


def test_set_num_sms_reaches_the_configs(monkeypatch):
    monkeypatch.setattr(deep_ep.Buffer, "num_sms", deep_ep.Buffer.num_sms)
    assert deep_ep.Buffer.get_dispatch_config(8) == deep_ep.Config()
    deep_ep.Buffer.set_num_sms(8)
    assert deep_ep.Buffer.num_sms == deep_ep.Buffer.get_combine_config(8).num_sms == 8


@pytest.mark.only("cuda")
def test_set_num_sms_caps_prefill_and_not_decode(rank):
    buffer, batch = rank.buffer, Batch(rank)
    decode_dispatch(buffer, batch)
    (group,) = buffer._windows.groups
    with (
        mock.patch.object(deep_ep.Buffer, "num_sms", deep_ep.Buffer.num_sms),
        mock.patch.object(group, "combine", wraps=group.combine) as combine,
        mock.patch.object(group, "shortcut", wraps=group.shortcut) as shortcut,
    ):
        deep_ep.Buffer.set_num_sms(2)
        buffer._latest = None
        decode_sms = buffer._gpus[group.device].decode_sms
        for layer, options, call, sms in (
            (prefill_layer, {}, combine, 2),
            (decode_layer, {"async_finish": True}, combine, decode_sms),
            (decode_layer, {}, shortcut, decode_sms),
        ):
            assert_close(layer(buffer, batch, **options), batch.layer_output())
            assert call.call_args.kwargs["sms"] == sms


def test_deep_eps_paths_lead_to_the_same_classes():
    for path, names in {
        "utils": ["EventHandle", "EventOverlap"],
        "utils.event": ["EventHandle", "EventOverlap"],
        "utils.envs": ["get_physical_domain_size", "get_logical_domain_size"],
        "buffer": ["Buffer", "Config"],
        "buffers.legacy": ["Buffer", "Config"],
        "buffers.elastic": ["ElasticBuffer", "EPHandle"],
    }.items():
        module = importlib.import_module(f"deep_ep.{path}")
        assert all(getattr(module, name) is getattr(deep_ep, name) for name in names)
    assert deep_ep.__version__ == "2.1.0"


@cpu_only
def test_positional_arguments_are_in_deep_eps_order(rank):
    buffer = deep_ep.Buffer(rank.world, 0, 0, False, 24, True, False, False, True)
    assert buffer.enable_shrink and not buffer.explicitly_destroy
    batch = Batch(rank)
    by_rank, by_node, by_expert, in_rank, _ = rank.buffer.get_dispatch_layout(batch.ids, EXPERTS)
    layout = by_rank, by_node, in_rank, by_expert
    rows = rank.buffer.internode_dispatch(
        batch.x, None, *layout, batch.ids, batch.weights, 1, deep_ep.Config()
    )[0]
    assert_same(rows, batch.delivered(batch.all_x))


def test_what_servers_look_at_before_they_call():
    assert "use_fabric" in inspect.signature(deep_ep.Buffer.__init__).parameters
    assert deep_ep.Buffer.is_sm90_compiled() and deep_ep.topk_idx_t is torch.int64
    config = deep_ep.Config(num_sms=24, num_max_rdma_chunked_recv_tokens=128)
    assert config.get_rdma_buffer_size_hint(14336, 8) == 0
    assert config.get_rdma_buffer_size_hint(14336, 16) > 0
    assert config.get_nvl_buffer_size_hint(14336, 8) <= 1 << 30


def test_an_event_runs_its_hook_once_and_can_release_itself():
    calls, event = [], deep_ep.Buffer.capture()
    event.register_hook_after_wait(lambda: calls.append(1))
    event.current_stream_wait()
    with event(release_handle=True):
        assert event.event is not None
    assert calls == [1] and event.event is None
    with pytest.raises(expertd.Error, match="async_finish"):
        event.current_stream_wait()


@pytest.mark.only("cuda")
def test_an_nccl_group_serves(device, tmp_path):
    source = f"""
import torch, torch.distributed as dist, deep_ep
dist.init_process_group("nccl", "file://{tmp_path}/store", rank=0, world_size=1)
buffer = deep_ep.Buffer(dist.group.WORLD, 0, 16 << 20, True, explicitly_destroy=True)
x = torch.randn(4, 512, device="{device}").bfloat16()
ids, weights = torch.arange(4, device=x.device).view(4, 1), torch.ones(4, 1, device=x.device)
rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 8, 4, use_fp8=False)
assert torch.equal(buffer.low_latency_combine(rows, ids, weights, handle)[0], x)
buffer.destroy()
dist.destroy_process_group()
"""
    ended = run_python(source, tmp_path)
    assert ended.returncode == 0, ended.stderr
