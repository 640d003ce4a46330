"""deep_ep.ElasticBuffer."""

import os
import time

import pytest
import torch

import deep_ep
import expertd
from expanded import Expanded, garbage, round_up
from layers import dispatch as dispatch_by_buffer
from layers import failing
from ranks import RANKS, environment
from reference import (
    EXPERTS,
    HIDDEN,
    MAX_TOKENS,
    TOPK,
    Batch,
    assert_close,
    assert_same,
    cast_to_fp8,
)

ALIGNMENT = 8


def dispatch(buffer, batch, x=None, **options):
    x = batch.x if x is None else x
    options = {"num_experts": EXPERTS, "expert_alignment": ALIGNMENT, **options}
    return buffer.dispatch(x, batch.ids, batch.weights, **options)


def layer(buffer, batch, **options):
    """With the experts on the expanded layout, as the device alone can tell them apart."""
    x, _, weights, handle, event = dispatch(buffer, batch, do_expand=True, **options)
    options.pop("do_cpu_sync", None)
    if event.event is not None:
        event.current_stream_wait()
    rows = torch.arange(len(x), device=x.device)
    experts = torch.bucketize(rows, handle.psum_num_recv_tokens_per_expert, right=True)
    y = (x.float() * (weights * (experts + batch.local[0] + 1))[:, None]).bfloat16()
    if "previous_event" in options:
        options["previous_event"] = buffer.capture()
    out, _, event = buffer.combine(y, handle, **options)
    if event.event is not None:
        event.current_stream_wait()
    return out


def assert_handle(handle, batch, synced):
    want, arrivals = Expanded(batch, ALIGNMENT), batch.arrivals()
    counts = torch.tensor([len(tokens) for tokens in arrivals])
    came = int(counts.sum())
    assert isinstance(handle, deep_ep.EPHandle)
    assert handle.num_recv_tokens == (came if synced else RANKS * MAX_TOKENS)
    assert handle.num_recv_tokens_per_expert_list == (want.padded if synced else [])
    assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == counts.cumsum(0).tolist()
    ends = want.ends if handle.do_expand else want.padding_ends
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends
    assert handle.num_unaligned_recv_tokens_per_expert.tolist() == want.counts
    assert_same(handle.topk_idx, batch.ids)
    assert torch.equal(handle.dst_buffer_slot_idx >= 0, batch.ids >= 0)
    metadata = handle.recv_src_metadata.cpu()
    assert metadata.shape == (handle.num_recv_tokens, 2 + TOPK)
    sources = [tokens + MAX_TOKENS * source for source, tokens in enumerate(arrivals)]
    assert metadata[:came, 0].tolist() == torch.cat(sources).tolist()
    assert (metadata[came:] == -1).all()
    return metadata[:came, 2:]


@pytest.mark.parametrize("sync", [True, False])
def test_dispatch_and_combine_by_token(rank, sync):
    buffer, batch = rank.elastic, Batch(rank)
    with torch.inference_mode(sync):
        stats = torch.ones(len(batch.local), dtype=torch.int32, device=rank.device)
    x, ids, weights, handle, event = dispatch(
        buffer, batch, do_cpu_sync=sync, cumulative_local_expert_recv_stats=stats
    )
    want_ids, _, counts = batch.delivered_routing()
    came = len(want_ids)
    assert event.event is None
    assert len(x) == (came if sync else RANKS * MAX_TOKENS)
    assert_same(x[:came], batch.delivered(batch.all_x))
    assert_same(ids[:came], want_ids)
    assert_same(weights[:came], batch.delivered(batch.all_weights))
    assert (ids[came:] == -1).all()
    assert (stats - 1).tolist() == counts
    assert_handle(handle, batch, sync)

    again, same_ids, no_weights, same_handle, _ = buffer.dispatch(batch.x.float(), handle=handle)
    assert_same(again[:came], x[:came].float())
    assert_same(same_ids, ids)
    assert no_weights is None and same_handle is handle
    doubled = buffer.dispatch(batch.x, topk_weights=2 * batch.weights, handle=handle)[2]
    assert_same(doubled[:came], 2 * weights[:came])

    y = batch.run_experts_by_token(x, ids, weights)
    ids.fill_(7)  # As vLLM does.
    out, summed, _ = buffer.combine(y, handle, weights, bias=(batch.x, -2 * batch.x))
    assert_close(out, batch.layer_output() - batch.x.cpu().float())
    assert_same(summed, torch.where(batch.ids >= 0, batch.weights, 0))


@pytest.mark.parametrize("sync", [True, False])
def test_dispatch_and_combine_expanded(rank, sync):
    buffer, batch = rank.elastic, Batch(rank)
    want = Expanded(batch, ALIGNMENT)
    x, ids, weights, handle, _ = dispatch(buffer, batch, do_expand=True, do_cpu_sync=sync)
    worst = round_up(RANKS * MAX_TOKENS * TOPK + (ALIGNMENT - 1) * len(batch.local), ALIGNMENT)
    assert ids is None
    assert len(x) == len(weights) == handle.num_expanded_tokens == (want.rows if sync else worst)
    want.assert_holds(x, want.of(batch.all_x))
    want.assert_holds(weights, want.weights())
    rows = assert_handle(handle, batch, sync)
    local_ids, local_weights, _ = batch.delivered_routing()
    assert torch.equal(rows >= 0, local_ids >= 0)
    assert_same(weights.cpu()[rows[rows >= 0]], local_weights[rows >= 0])

    out, returned, _ = buffer.combine(want.run_experts(x, weights), handle, weights, batch.x)
    assert_close(out, batch.layer_output() + batch.x.cpu().float())
    assert_same(returned, torch.where(batch.ids >= 0, batch.weights, 0))


@pytest.mark.parametrize("sync", [True, False])
def test_combine_takes_rows_that_are_cut_to_those_in_use(rank, sync):
    buffer, batch = rank.elastic, Batch(rank)
    want, returned = Expanded(batch, ALIGNMENT), torch.where(batch.ids >= 0, batch.weights, 0)
    x, _, weights, handle, _ = dispatch(buffer, batch, do_expand=True, do_cpu_sync=sync)
    y, weights = want.run_experts(x, weights).repeat(2, 1), weights.repeat(2)
    for rows in (want.ends[-1], want.rows, len(x) + 5):
        out, out_weights, _ = buffer.combine(y[:rows], handle, weights[:rows])
        assert_close(out, batch.layer_output())
        assert_same(out_weights, returned)
    handle.num_expanded_tokens = want.rows
    again = buffer.dispatch(batch.x, handle=handle, do_expand=True)[0]
    assert len(again) == want.rows
    want.assert_holds(again, want.of(batch.all_x))

    x, ids, weights, handle, _ = dispatch(buffer, batch, do_cpu_sync=sync)
    y, came = batch.run_experts_by_token(x, ids, weights), sum(map(len, batch.arrivals()))
    out, out_weights, _ = buffer.combine(y[:came], handle, weights[:came])
    assert_close(out, batch.layer_output())
    assert_same(out_weights, returned)


@pytest.mark.parametrize("max_tokens", [MAX_TOKENS, 2048], ids=["low-latency", "general"])
def test_combine_takes_rows_that_end_at_the_last_expert_in_use(rank, max_tokens):
    buffer, batch, local = rank.elastic, Batch(rank), EXPERTS // RANKS
    for ids in batch.all_ids:
        ids[ids % local >= 2] = -1
    batch.ids, want = batch.mine(batch.all_ids), Expanded(batch, 64)
    options = {"expert_alignment": 64, "num_max_tokens_per_rank": max_tokens}
    x, _, weights, handle, _ = dispatch(buffer, batch, do_expand=True, **options)
    y = want.run_experts(x, weights)[: want.ends[1]]
    assert_close(buffer.combine(y, handle)[0], batch.layer_output())


@pytest.mark.parametrize("expand", [True, False])
def test_a_later_buffer_takes_the_handle_but_not_too_few_rows(rank, expand):
    old, batch = rank.new_elastic(), Batch(rank)
    x, _, _, handle, _ = dispatch(old, batch, do_expand=expand, expert_alignment=1)
    want = old.combine(x, handle)[0]
    old.destroy()
    with environment(EXPERTD_WATCH="0"):
        new = rank.new_elastic(num_bytes=4 << 20)
    with failing(new, "rank 1.*`x`"):
        new.combine(x[: len(x) - (rank.index == 1)], handle)
    assert_same(new.combine(x, handle)[0], want)
    assert_same(new.dispatch(batch.x, handle=handle, do_expand=expand)[0], x)
    new.destroy()


@pytest.mark.parametrize("sync", [True, False])
def test_an_expanded_handle_also_routes_by_token(rank, sync):
    buffer, batch = rank.elastic, Batch(rank)
    handle = dispatch(buffer, batch, do_expand=True, do_cpu_sync=sync)[3]
    x, ids, _, _, _ = buffer.dispatch(batch.x, handle=handle)
    want_ids = batch.delivered_routing()[0]
    assert len(x) == handle.num_recv_tokens
    assert_same(x[: len(want_ids)], batch.delivered(batch.all_x))
    assert_same(ids[: len(want_ids)], want_ids)


@pytest.mark.parametrize("alignment", [3, 128])
def test_a_cached_handle_zeroes_the_padding_of_garbage(rank, alignment):
    buffer, batch, other = rank.elastic, Batch(rank), Batch(rank, 1)
    want = Expanded(batch, alignment)
    handle = dispatch(buffer, batch, do_expand=True, expert_alignment=alignment)[3]
    all_values, all_scales = zip(*map(cast_to_fp8, other.all_x), strict=True)
    all_values = [values.view(torch.uint8) for values in all_values]
    x = other.mine(all_values).view(torch.float8_e4m3fn), other.mine(all_scales)
    options = {"handle": handle, "do_expand": True, "use_tma_aligned_col_major_sf": True}
    with garbage():
        (left, _), _, _, _, _ = buffer.dispatch(x, **options)
        (values, scales), _, weights, _, _ = buffer.dispatch(
            x, topk_weights=batch.weights, do_zero_padding=True, **options
        )
    # Staging may leave anything in padding that is not to be zeroed.
    if rank.device.type == "cuda" or os.environ.get("EXPERTD_PLACEMENT") != "daemon":
        assert (left.view(torch.uint8) == 0xFF).all(1).sum() == want.rows - len(want.used)
    assert values.dtype is torch.float8_e4m3fn and len(values) == len(scales) == want.rows
    assert scales.stride() == (1, round_up(want.rows, 4))
    want.assert_holds(values.view(torch.uint8), want.of(all_values), want.rows)
    want.assert_holds(scales, want.of(all_scales), want.rows)
    want.assert_holds(weights, want.weights(), want.rows)


@pytest.mark.parametrize("expand", [True, False])
def test_ranks_that_send_or_get_nothing(rank, expand):
    buffer, batch = rank.elastic, Batch(rank, tokens=(5, 0, 3))
    for ids in (*batch.all_ids, batch.ids):
        ids.masked_fill_(ids >= EXPERTS // RANKS, -1)
    x, _, weights, handle, _ = dispatch(buffer, batch, do_expand=expand)
    assert (len(x) == 0) == (rank.index != 0)
    assert buffer.dispatch(batch.x.float(), handle=handle, do_expand=expand)[0].shape == x.shape
    out, _, _ = buffer.combine(x, handle, weights)
    copies = (batch.ids >= 0).sum(1, keepdim=True).clamp(max=TOPK if expand else 1)
    assert_close(out, (batch.x.float() * copies).cpu())
    assert handle.recv_src_metadata.shape[1] == handle.topk_idx.shape[1] + 2


def test_a_single_reduction_rounds_once(rank):
    buffer, batch = rank.new_elastic(allow_multiple_reduction=False), Batch(rank)
    want = Expanded(batch, ALIGNMENT)
    x, _, _, handle, _ = dispatch(buffer, batch, do_expand=True)
    out, _, _ = buffer.combine(want.run_experts(x, 1), handle, bias=batch.x)
    total = batch.x.float()
    for ids in batch.ids.T:
        total += (batch.x.float() * (ids[:, None] + 1)).bfloat16()
    assert_same(out, total.bfloat16())
    buffer.destroy()


def test_the_ids_are_copied_unless_the_caller_says_otherwise(rank):
    buffer, batch = rank.elastic, Batch(rank)
    copied = dispatch(buffer, batch)[3]
    assert dispatch(buffer, batch, do_handle_copy=False)[3].topk_idx is batch.ids
    batch.ids.fill_(0)
    assert_same(copied.topk_idx, batch.all_ids[rank.index])


@pytest.mark.parametrize("sums_parts", [False, True])
@pytest.mark.parametrize("expand", [False, True])
def test_ids_that_the_caller_has_left_alone_change_no_bit(rank, expand, sums_parts):
    buffer, batch = rank.new_elastic(allow_multiple_reduction=sums_parts), Batch(rank)
    batch.ids[5, 1] = batch.ids[5, 0]
    x, _, weights, handle, _ = dispatch(buffer, batch, do_expand=expand)
    x = torch.randn_like(x)
    want, event = buffer.combine(x, handle, weights, batch.x), buffer.capture()
    assert handle.topk_idx.shape == batch.ids.shape
    got = buffer.combine(x, handle, weights, batch.x, previous_event=event)
    assert_same(got[0], want[0])
    assert_same(got[1], want[1])
    buffer.destroy()


@pytest.mark.parametrize(("expand", "sums_parts"), [(False, True), (True, True), (True, False)])
def test_combine_reads_the_ids_of_the_handle(rank, expand, sums_parts):
    with environment(EXPERTD_WATCH="0"):
        buffer = rank.new_elastic(allow_multiple_reduction=sums_parts)
    for copies, inference in [(True, True), (False, False), (False, True)]:
        with torch.inference_mode(inference):
            batch = Batch(rank)
            if rank.index != 2:
                batch.x[::4] = torch.nan
            x, _, weights, handle, _ = dispatch(
                buffer, batch, do_expand=expand, do_handle_copy=copies
            )
            if rank.index != 2:
                # Like a kernel's, these writes are ones that PyTorch does not count.
                handle.topk_idx.data[:, 1], handle.topk_idx.data[::4] = -1, -1
            out, returned, _ = buffer.combine(x, handle, weights)
        ids, named = batch.all_ids[rank.index], handle.topk_idx.cpu() >= 0
        on_rank = (batch.owners[ids][:, :, None] == torch.arange(RANKS)) & (ids >= 0)[:, :, None]
        still_named = (on_rank & named[:, :, None]).any(1)
        parts = still_named * on_rank.sum(1) if expand else still_named
        rows = (parts if sums_parts else named).sum(1, keepdim=True)
        assert_close(out, batch.x.cpu().float().nan_to_num() * rows)
        assert_same(returned, batch.weights.cpu() * named)
    with failing(buffer, "rank [01].*`topk_idx` that the caller has changed"):
        buffer.dispatch(batch.x, handle=handle, do_expand=expand)
    handle.topk_idx = handle.topk_idx + (rank.index == 1)
    with failing(buffer, "rank 1.*`topk_idx` that the caller has changed"):
        buffer.combine(x, handle)
    buffer.destroy()


def test_calls_on_the_communication_stream(rank):
    buffer = rank.elastic
    for seed, is_async in enumerate((True, False, True)):
        batch = Batch(rank, seed)
        started = {"previous_event": buffer.capture(), "allocate_on_comm_stream": True}
        out = layer(buffer, batch, async_with_compute_stream=is_async, **(started if seed else {}))
        assert_close(out, batch.layer_output())


@pytest.mark.only("cuda")
def test_a_graph_captures_calls_that_do_not_wait(rank):
    buffer, batch, graph = rank.elastic, Batch(rank), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(expertd.ArgumentError, match="do_cpu_sync=False"):
            dispatch(buffer, batch)
        out = layer(buffer, batch, do_cpu_sync=False, async_with_compute_stream=True)
    for seed in (1, 2):
        batch.load(Batch(rank, seed))
        graph.replay()
        assert_close(out, batch.layer_output())


def test_the_barrier_waits_for_every_rank(rank, tmp_path):
    buffer = rank.elastic
    for turn in range(RANKS):
        if turn == rank.index:
            time.sleep(0.05)
            (tmp_path / str(turn)).touch()
        buffer.barrier(use_comm_stream=turn == 0, with_cpu_sync=True)
        assert (tmp_path / str(turn)).exists()


def test_a_pipeline_in_both_directions(rank):
    size = deep_ep.ElasticBuffer.get_pp_buffer_size_hint(4096, 2)
    buffer = rank.new_elastic(num_bytes=size)
    after, before = (rank.index + 1) % RANKS, (rank.index - 1) % RANKS

    def message(source, number):
        return torch.full((8, 32 * number), source + number / 8, device=rank.device)

    with pytest.raises(expertd.Error, match="pp_set_config"):
        buffer.pp_send(message(0, 1), after)
    for most, numbers in ((2048, (1, 2)), (4096, (4, 3))):
        buffer.pp_set_config(most, 2)
        for number in numbers:
            buffer.pp_send(message(rank.index, number), after)
            buffer.pp_send(-message(rank.index, number), before, num_sms=2)
        for number in numbers:
            for source, sign in ((before, 1), (after, -1)):
                got = torch.empty_like(message(source, number))
                buffer.pp_recv(got, source)
                assert_same(got, sign * message(source, number))
        with pytest.raises(expertd.ArgumentError, match=str(most)):
            buffer.pp_send(message(0, 5), after)
    buffer.barrier()
    buffer.destroy()


def test_sizes_and_domains(rank):
    buffer, hint = rank.elastic, deep_ep.ElasticBuffer.get_buffer_size_hint
    assert buffer.num_bytes == hint(rank.world, MAX_TOKENS, HIDDEN, TOPK)
    sizes = [hint(rank.world, tokens, 7168) for tokens in (1, 1024, 1 << 19)]
    assert sizes == sorted(set(sizes)) and all(size % (2 << 20) == 0 for size in sizes)
    assert (buffer.rank_idx, buffer.num_ranks) == (rank.index, RANKS)
    assert buffer.get_physical_domain_size() == buffer.get_logical_domain_size() == (1, RANKS)
    unused = torch.distributed.new_group()
    assert deep_ep.get_physical_domain_size(unused) == (1, RANKS)
    assert deep_ep.get_logical_domain_size(unused) == (1, RANKS)
    sms = buffer.get_theoretical_num_sms(EXPERTS, TOPK)
    qps = buffer.get_theoretical_num_qps(sms)
    assert sms > 0 and 0 < qps <= buffer.num_allocated_qps
    batch = Batch(rank)
    assert_close(layer(buffer, batch, num_sms=sms, num_qps=qps), batch.layer_output())


def test_bad_calls_are_refused_by_name(rank):
    buffer, batch = rank.new_elastic(), Batch(rank)
    x, handle = batch.x, dispatch(buffer, batch)[3]
    for words, call in [
        ("topk_idx", lambda: buffer.dispatch(x)),
        ("num_experts", lambda: dispatch(buffer, batch, num_experts=EXPERTS + 1)),
        ("do_expand", lambda: dispatch(buffer, batch, do_zero_padding=True)),
        ("alignment", lambda: dispatch(buffer, batch, expert_alignment=0)),
        ("num_max_tokens_per_rank", lambda: dispatch(buffer, batch, num_max_tokens_per_rank=6)),
        ("num_sms", lambda: dispatch(buffer, batch, num_sms=-1)),
        ("do_cpu_sync", lambda: buffer.dispatch(x, handle=handle, do_cpu_sync=True)),
        ("recv_stats", lambda: buffer.dispatch(x, None, None, batch.ids.int()[0], handle=handle)),
        ("do_expand", lambda: buffer.dispatch(x, handle=handle, do_expand=True)),
        ("expert_alignment", lambda: buffer.dispatch(x, handle=handle, expert_alignment=4)),
        ("`x`", lambda: buffer.dispatch(x[1:], handle=handle)),
        ("`handle`", lambda: buffer.combine(x, dispatch_by_buffer(rank.buffer, batch)[4])),
        ("`x`", lambda: buffer.combine(x.repeat(20, 1), handle)),
        ("num_bytes", lambda: deep_ep.ElasticBuffer(rank.world)),
    ]:
        with pytest.raises(expertd.ArgumentError, match=words):
            call()
    for name, words in [("engram_fetch", "Engram"), ("all_gather", "all-gather")]:
        with pytest.raises(NotImplementedError, match=f"{words} is outside expertd"):
            getattr(buffer, name)(x)
    if rank.index == 1:
        batch.ids[2, 0] = EXPERTS
    with pytest.raises(expertd.OperationError, match="token 2 of rank 1"):
        dispatch(buffer, batch, do_expand=True)
    buffer.destroy()
    with pytest.raises(expertd.Error, match="destroyed"):
        buffer.barrier()
