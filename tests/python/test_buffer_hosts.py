"""deep_ep's promises across nodes, where the kernels run another protocol."""

import gc
import warnings

import pytest
import torch.distributed as dist

import deep_ep
import test_decode
import test_disagreements
import test_elastic
import test_layout
import test_windows
from ranks import RANKS, Rank
from test_hosts import private_daemons


def ask_for_nvlink_between_hosts(rank):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        deep_ep.Buffer(dist.group.WORLD, 4 << 20, allow_mnnvl=True).destroy()
    told = [warning for warning in caught if "NVLink between hosts" in str(warning.message)]
    assert len(told) == (1 if rank.index == 0 else 0)


CASES = {
    "nvlink between hosts": (ask_for_nvlink_between_hosts,),
    "layout": (
        test_layout.test_the_layout_decides_the_rows_and_the_counts,
        test_layout.drop_a_column_on_one_rank,
    ),
    "combine ids": (test_decode.test_combine_sums_the_experts_that_its_own_ids_name, {}),
    "rounded once": (
        test_decode.test_sums_that_are_rounded_once_do_not_depend_on_where_the_experts_lie,
    ),
    "whole weights": (test_elastic.test_dispatch_and_combine_by_token, False),
    "cut rows": (test_elastic.test_combine_takes_rows_that_are_cut_to_those_in_use, False),
    "handle ids by token": (test_elastic.test_combine_reads_the_ids_of_the_handle, False, True),
    "handle ids expanded": (test_elastic.test_combine_reads_the_ids_of_the_handle, True, True),
    "handle ids unsummed": (test_elastic.test_combine_reads_the_ids_of_the_handle, True, False),
    "decode differs": (test_disagreements.test_decode_calls_that_differ, 2, False),
    "masking decode differs": (test_disagreements.test_decode_calls_that_differ, 1, True),
    "prefill differs": (test_disagreements.test_prefill_calls_that_differ,),
    "both bounds": (test_windows.test_prefill_and_decode_stay_within_both_bounds, "decode", True),
    "DeepEP's bytes": (test_windows.test_the_bytes_that_deep_ep_needs_are_enough, RANKS, False),
}


@pytest.mark.only("cpu")
@pytest.mark.parametrize("case", CASES)
def test_two_nodes(rank, case):
    test, *arguments = CASES[case]
    with private_daemons(rank, "aab"):
        test(Rank(rank.device), *arguments)
        # The daemons end once the buffers are gone, and a caught error may still hold one.
        gc.collect()
