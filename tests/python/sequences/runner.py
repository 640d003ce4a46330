"""Runs sequences on one rank of the default process group."""

import torch

from sequences.decode import Decode
from sequences.draws import Draws
from sequences.elastic import Elastic
from sequences.prefill import Prefill
from sequences.record import Record

FLOWS = {"prefill": Prefill, "decode": Decode, "elastic": Elastic}


def run_sequence(sequence, buffers):
    """Returns the trace and the failures."""
    seed, kinds = sequence
    buffers.announce(f"seed {seed}, before its first call")
    draws, own, record = Draws(seed), Draws(f"{seed} on rank {buffers.rank}"), Record()
    if buffers.decode.enable_shrink and "decode" in kinds and draws.chance(0.1):
        check_masks(buffers, record, draws)
    chosen = draws.choices(kinds, k=draws.pick(1, 2, 2, 3))
    if draws.chance(0.3):
        chosen = chosen[:1] * len(chosen)
    live = [
        FLOWS[kind](f"seed {seed}, {kind} flow {number}", buffers, record).calls()
        for number, kind in enumerate(chosen)
    ]
    while live:
        flow = draws.choice(live)
        with torch.inference_mode(own.chance(0.3)):
            if next(flow, "done") == "done":
                live.remove(flow)
    return record.check()


def check_masks(buffers, record, draws):
    """Nobody is lost, so each of these calls leaves the mask empty."""
    with torch.inference_mode(draws.chance()):
        mask = torch.ones(buffers.ranks, dtype=torch.int32, device=buffers.device)
    if draws.chance():
        buffers.decode.low_latency_update_mask_buffer(draws.randrange(buffers.ranks), False)
    if draws.chance():
        buffers.decode.low_latency_clean_mask_buffer()
    buffers.decode.low_latency_query_mask_buffer(mask)
    record.same("the mask", mask, torch.zeros(buffers.ranks, dtype=torch.int32))
