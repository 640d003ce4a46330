"""The low-latency protocol has its arrival marks in the data, so no data may pass for one."""

import pytest
import torch

from ranks import RANKS
from reference import EXPERTS, MAX_TOKENS, assert_same

WORDS = 256
MARK_KEY = 0xFFB1FFC5
INDEX = torch.arange(WORDS)
PAYLOADS = {
    "zeros": INDEX * 0,
    "ones": INDEX * 0 + 0xFFFFFFFF,
    "key": INDEX * 0 + MARK_KEY,
    "key_and_note": torch.where(INDEX % 4 == 0, MARK_KEY, INDEX % 8 // 4),
    "every_nan": (0x7F80 | INDEX % 128 | INDEX // 128 << 15) * 0x10001,
}


@pytest.mark.parametrize("split", [False, True])
def test_any_bits_arrive_and_come_back(rank, split):
    ids = torch.full((2, 1), 0, device=rank.device)
    for words in PAYLOADS.values():
        x = words.to(torch.int32).repeat(2, 1).to(rank.device).view(torch.bfloat16)
        got = rank.group.dispatch_by_expert(x, ids, EXPERTS, MAX_TOKENS, split=split)
        if split:
            got.receive()
        if rank.index == 0:
            assert_same(
                got.x[0, : 2 * RANKS].view(torch.int32), x.view(torch.int32).repeat(RANKS, 1)
            )
        back = rank.group.combine(got.x, got.handle, split=split)
        if split:
            back.receive()
        torch.testing.assert_close(back.x, x, rtol=0, atol=0, equal_nan=True)
