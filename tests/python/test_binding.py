"""What the native binding promises of PyTorch, of Python's objects and of failed allocations."""

import ast
import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import deep_ep
import expertd
from allocations import after_each_allocation
from layers import decode_layer, expert_layer, prefill_layer, token_layer
from ranks import RANKS
from reference import EXPERTS, HIDDEN, MAX_TOKENS, TOPK, Batch, assert_close, assert_same


def trees_of(package):
    """Leaves out the packages that an installed expertd carries for `expertctl run`."""
    folder = Path(package.__file__).parent
    paths = sorted(set(folder.rglob("*.py")) - set((folder / "dropins").rglob("*.py")))
    return [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def private_names_from(root, package):
    """What `package` imports from `root`, or names by a path from it, with a leading underscore."""
    paths = []
    for _, node in trees_of(package):
        if isinstance(node, ast.ImportFrom):
            paths += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        elif isinstance(node, ast.Attribute):
            paths.append(ast.unparse(node))
    ours = [path for path in paths if path.startswith(f"{root}.")]
    assert ours
    return {path for path in ours if "._" in path.replace(".__", ".")}


def test_no_private_name_of_pytorch_is_imported():
    assert private_names_from("torch", expertd) | private_names_from("torch", deep_ep) == set()


def test_no_private_attribute_of_a_tensor_is_used():
    private = {name for name in dir(torch.Tensor) if name[0] == "_" != name[1]}
    nodes = [node for package in (expertd, deep_ep) for _, node in trees_of(package)]
    assert not private & {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def test_deep_ep_uses_only_the_public_interface():
    assert private_names_from("expertd", deep_ep) == set()

    def attributes(package):
        return [node for _, node in trees_of(package) if isinstance(node, ast.Attribute)]

    private = {node.attr for node in attributes(expertd) if node.attr[0] == "_" != node.attr[1]}
    of_others = {node.attr for node in attributes(deep_ep) if ast.unparse(node.value) != "self"}
    # Both use named tuples, and each has an attribute `_order` of its own.
    assert private & of_others <= {"_replace", "_order"}


def test_outputs_are_ordinary_tensors(rank):
    """Trainers free a result by resizing its storage, which memory from DLPack does not allow."""
    got = rank.group.dispatch(Batch(rank).x, Batch(rank).ids, EXPERTS, cast="fp8")
    rank.group.synchronize()
    for tensor in (got.x, got.scales, got.ids):
        assert type(tensor) is torch.Tensor and not tensor.is_inference()
        assert tensor.untyped_storage().resize_(0).nbytes() == 0


def test_the_parts_of_a_storage_are_no_views(rank):
    """Autograd has saved one of them here, and would refuse to go on after a write to a view."""
    by_rank, by_expert, in_rank = rank.group.tally(Batch(rank).ids, EXPERTS)
    assert all(part.data_ptr() % 16 == 0 for part in (by_rank, by_expert, in_rank))
    factors = torch.ones(EXPERTS, device=rank.device, requires_grad=True)
    total = (factors * by_expert).sum()
    by_rank.zero_()
    total.backward()
    assert_same(factors.grad, by_expert.float().cpu())


@pytest.mark.parametrize("mode", ["inference", "dispatch", "function"])
def test_outputs_are_allocated_under_pytorchs_modes(rank, mode):
    batch, counter = Batch(rank), FlopCounterMode(display=False)
    modes = {"inference": torch.inference_mode(), "dispatch": counter}
    with modes.get(mode, torch.device("meta")):
        got = rank.group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS)
    assert got.x.is_inference() == got.counts.is_inference() == (mode == "inference")
    batch.assert_by_expert(got.x, got.counts)


def test_a_lack_of_memory_raises_pytorchs_own_error(rank):
    batch = Batch(rank, hidden=16384)
    with pytest.raises(RuntimeError, match="ried to allocate"):
        rank.group.dispatch(batch.x, batch.ids, EXPERTS, capacity=1 << 25)
    with pytest.raises(RuntimeError, match="only expertd itself"):
        torch.ops.expertd_binding.allocate1()
    batch = Batch(rank)
    assert_close(token_layer(rank.group, batch)[1], batch.layer_output())


@pytest.mark.only("cuda")
def test_the_fill_of_the_deterministic_mode_comes_before_the_call(rank):
    batch, side = Batch(rank), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.use_deterministic_algorithms(True)
    try:
        torch.cuda._sleep(200_000_000)  # Each new tensor is filled with NaN behind this.
        got = rank.group.dispatch(batch.x, batch.ids, EXPERTS, stream=side)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.cuda.synchronize()
    assert_same(got.x, batch.delivered(batch.all_x))


def test_a_shortcut_serves_only_its_shape(rank):
    batch, narrow = Batch(rank), Batch(rank, hidden=256)
    shortcut = rank.group.shortcut(HIDDEN, EXPERTS, TOPK, MAX_TOKENS)
    dispatch, combine = shortcut.dispatch, shortcut.combine
    for x, experts in ((narrow.x, EXPERTS), (batch.x, 2 * EXPERTS), (batch.x.float(), EXPERTS)):
        assert dispatch(x, batch.ids, experts, MAX_TOKENS, None, "row", False) is None
    rows, _, counts, handle, receive = dispatch(
        batch.x, batch.ids, EXPERTS, MAX_TOKENS, None, "row", True
    )
    receive()
    batch.assert_by_expert(rows, counts)
    rows = batch.run_experts(rows)
    fewer = batch.ids[:2], batch.weights[:2]
    assert combine(rows, handle, *fewer, None, False) is None
    assert combine(rows[..., :256].clone(), handle, batch.ids, batch.weights, None, False) is None
    out, _, _ = combine(rows, handle, batch.ids, batch.weights, None, False)
    assert_close(out, batch.layer_output())


def test_the_stream_is_chosen_before_the_outputs_are_allocated(rank):
    batch, steps = Batch(rank), []
    with after_each_allocation(steps.append):
        got = rank.group.dispatch(
            batch.x, batch.ids, EXPERTS, choose_stream=lambda: steps.append(None)
        )
    order = [*map(id, steps)]
    assert order.index(id(None)) < order.index(id(got.x))


def test_a_count_foretells_its_dispatch(rank):
    group, batch = rank.group, Batch(rank)
    hidden = batch.x.shape[1]
    counts = group.count(batch.ids, EXPERTS, hidden)
    assert counts == (len(batch.delivered(batch.all_x)), batch.delivered_routing()[2])
    counts = group.count(batch.ids, EXPERTS, hidden, layout="expanded", alignment=16)
    got = group.dispatch_expanded(batch.x, batch.ids, EXPERTS, alignment=16)
    assert counts == (len(got.x), got.counts)


@pytest.mark.parametrize("tokens", [9, 520], ids=["small", "sent early"])
def test_any_allocation_of_a_dispatch_may_fail(rank, tokens):
    batch = Batch(rank, tokens=(tokens, tokens, 3), hidden=2048)

    def run():
        return group.dispatch(batch.x, batch.ids, EXPERTS, weights=batch.weights)

    def fail(_):
        if next(numbers) == failing:
            raise torch.OutOfMemoryError

    with rank.join(slot_bytes=3 << 20) as group:
        # The handle comes before the count. The rows, their ids and their weights come after it.
        for failing in range(4):
            numbers = iter(range(9))
            if rank.index == 1:
                with pytest.raises(torch.OutOfMemoryError), after_each_allocation(fail):
                    run()
            elif failing > 0 and tokens < 512:
                with pytest.raises(expertd.OperationError, match="raised after its count"):
                    run()
                    group.synchronize()
            elif failing > 0:
                assert_same(run().x, batch.delivered(batch.all_x))
            assert_close(token_layer(group, batch)[1], batch.layer_output())


def test_a_split_call_keeps_its_tensors_until_its_receive_half(rank):
    group, batch = rank.group, Batch(rank)
    got = group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS, split=True)
    rows, receive = weakref.ref(got.x), got.receive
    del got
    assert rows() is not None
    receive()
    assert rows() is None


def test_calls_leak_no_object(rank):
    group, buffer, batch = rank.group, rank.buffer, Batch(rank)

    def calls():
        token_layer(group, batch), expert_layer(group, batch), group.masked(), group.waited_ns()
        prefill_layer(buffer, batch), decode_layer(buffer, batch, return_recv_hook=True)
        for ids in (batch.ids.float(), torch.full_like(batch.ids, EXPERTS)):
            with pytest.raises(expertd.Error):
                group.dispatch(batch.x, ids, EXPERTS)

    def in_use(repeats):
        for _ in range(repeats):
            calls()
        gc.collect()
        return sys.getallocatedblocks(), [sys.getrefcount(t) for t in (batch.x, batch.ids, group)]

    (blocks, references), repeats = in_use(20), 60
    later_blocks, later_references = in_use(repeats)
    assert later_references == references
    assert later_blocks - blocks < repeats


def test_a_shortcut_makes_handles_of_the_callers_class(rank):
    class Own(expertd.Handle):
        __slots__ = ()

    batch, shape = Batch(rank), (HIDDEN, EXPERTS, TOPK, MAX_TOKENS)
    with pytest.raises(expertd.ArgumentError, match="`handle_type`"):
        rank.group.shortcut(*shape, handle_type=tuple)
    shortcut = rank.group.shortcut(*shape, handle_type=Own)
    rows, _, _, handle, receive = shortcut.dispatch(
        batch.x, batch.ids, EXPERTS, MAX_TOKENS, None, "row", True
    )
    for wrong, options in (((None, None), {}), ((), {"lane": 0})):
        with pytest.raises(TypeError, match="only `stream`"):
            receive(*wrong, **options)
    receive(stream=None)
    assert type(handle) is Own
    got = rank.group.combine(batch.run_experts(rows), handle, weights=batch.weights)
    assert_close(got.x, batch.layer_output())


def test_a_repeated_call_is_still_checked_for_its_addresses(rank):
    batch, group = Batch(rank, tokens=(4,) * RANKS), rank.group
    got = group.dispatch_by_expert(batch.x, batch.ids, EXPERTS, MAX_TOKENS)
    rows = batch.run_experts(got.x)
    room = rows.new_empty(batch.x.numel() + 8)

    def combine(out, weights=batch.weights):
        return group.combine(rows, got.handle, weights=weights, out=out.view_as(batch.x)).x

    assert_close(combine(room[8:]), batch.layer_output())
    with pytest.raises(expertd.ArgumentError, match="aligned"):
        combine(room[1:-7])
    within = room[8:].view(torch.float32)[: batch.weights.numel()].view_as(batch.weights)
    with pytest.raises(expertd.ArgumentError, match="overlap"):
        combine(room[8:], within)
    assert_close(combine(room[:-8]), batch.layer_output())


@pytest.mark.parametrize("cast", [None, "fp8"])
def test_outputs_that_were_allocated_ahead_fit_any_next_batch(rank, cast):
    """The storage for a dispatch is guessed from the one before it."""
    for tokens in (20, 20, 22, 24, 1, 0, 24, 12, 13):
        batch = Batch(rank, tokens=(tokens,) * RANKS)
        options = {"weights": batch.weights, "cast": cast, "scale_layout": "aligned_column"}
        got = rank.group.dispatch(batch.x, batch.ids, EXPERTS, **options)
        with after_each_allocation(lambda _: None):  # Under a mode nothing is allocated ahead.
            exact = rank.group.dispatch(batch.x, batch.ids, EXPERTS, **options)
        outputs = [each for each in zip(got[:4], exact[:4], strict=True) if each[0] is not None]
        for output, wanted in outputs:
            assert (output.shape, output.stride()) == (wanted.shape, wanted.stride())
            assert torch.equal(output.float(), wanted.float())
            has, needs = (each.untyped_storage().nbytes() for each in (output, wanted))
            assert needs <= has <= 2 * needs + 20 * output.shape[1] * output.itemsize


def test_the_stream_is_chosen_again_for_outputs_that_come_later(rank):
    def choices(tokens, answer):
        batch, calls = Batch(rank, tokens=(tokens,) * RANKS), []
        rank.group.dispatch(
            batch.x, batch.ids, EXPERTS, choose_stream=lambda: calls.append(None) or answer
        )
        return len(calls)

    choices(24, True)
    assert [choices(24, True), choices(24, False), choices(1, True)] == [1, 2, 2]


def test_a_failure_in_choosing_the_stream_leaves_the_ranks_in_step(rank):
    batch = Batch(rank)

    def fail():
        raise LookupError

    with pytest.raises(LookupError):
        rank.group.dispatch(batch.x, batch.ids, EXPERTS, choose_stream=fail)
    got = rank.group.dispatch(batch.x, batch.ids, EXPERTS)
    assert_same(got.x, batch.delivered(batch.all_x))
