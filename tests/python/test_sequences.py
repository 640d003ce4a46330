"""Seeded sequences of `deep_ep` calls against the plain reference. sequences/ describes them."""

import pytest
import torch

from programs import run_python
from sequences.buffers import Buffers
from sequences.record import Order, Record, differences
from sequences.runner import run_sequence
from sequences.traces import Sequence

SEQUENCES = [Sequence(seed) for seed in range(120)]


@pytest.mark.crowds
@pytest.mark.parametrize("variant", [False, True])
def test_sequences_agree_with_the_reference(rank, variant):
    buffers = Buffers(rank.device, variant)
    chosen = [sequence for sequence in SEQUENCES if sequence.variant == variant]
    failures = [failure for each in chosen for failure in run_sequence(each, buffers)[1]]
    buffers.destroy()
    assert not failures, "\n".join(failures[:12])


FAILING_SEED = """
import torch.distributed as dist
from sequences.flow import Flow
def meet(flow):
    assert not (flow.name.startswith("seed 2,") and dist.get_rank() == 1), "on purpose"
Flow.meet = meet
"""


def test_a_run_outlives_a_failed_call_and_a_second_completes_its_traces(tmp_path):
    def run(arguments, before=""):
        words = ["sequences", "--device=cpu", "--ranks=2", *arguments.split()]
        source = f"import sys, sequences.__main__ as m; sys.argv = {words}; sys.exit(m.main())"
        return run_python(f"{before}\n{source}", tmp_path)

    first, second = tmp_path / "first", tmp_path / "second"
    failed = run(f"--count 6 --restarts 1 --save {first}", FAILING_SEED)
    assert failed.returncode == 1 and "rank 1 failed at seed 2, " in failed.stdout
    assert "5 of 5 sequences agree" in failed.stdout
    assert "1 of 1 sequences agree" in run(f"--count 6 --skip {first} --save {second}").stdout
    both = run(f"--against {first} {second}")
    assert both.returncode == 0 and "6 of 6 sequences agree with the traces" in both.stdout


ROWS = torch.arange(1.0, 33).view(4, 8).bfloat16()


@pytest.mark.parametrize(
    ("arrival", "right"),
    [([0, 1, 2, 3], True), ([1, 0, 3, 2], True), ([0, 2, 1, 3], False), ([0, 0, 2, 3], False)],
)
def test_rows_may_change_places_only_within_their_run(arrival, right):
    record, got = Record(), ROWS[arrival]
    record.same("x", got, ROWS, Order(got, ROWS, torch.arange(4), torch.tensor([0, 0, 1, 1])))
    assert (not record.check()[1]) == right


def trace_of_sum(got, terms):
    record = Record()
    record.sum("x", got.bfloat16(), terms)
    return record.check()


@pytest.mark.parametrize(("factor", "right"), [(1.002, True), (0.97, False), (torch.nan, False)])
def test_sums_may_differ_only_by_rounding(factor, right):
    terms = torch.stack([ROWS.float(), ROWS.float() / 3], 1)
    exact, _ = trace_of_sum(terms.sum(1), terms)
    trace, failures = trace_of_sum(terms.sum(1) * factor, terms)
    assert (not failures) == right
    assert (not differences(trace, exact)) == right


def test_traces_of_other_sums_differ():
    terms = ROWS.float()[:, None]
    one, other = (trace_of_sum(ROWS * factor, terms * factor)[0] for factor in (1, 2))
    assert differences(one, other) == ["x"]
