"""The two forms of `low_latency_combine(overlap=True)`, which branches of DeepEP have for SGLang.

DeepGEMM's masked product adds 1 to a word of `comp_signal` for each tile that it has stored of
`block_m` rows. FlashInfer's adds 1 to an expert's word of `src_signals` for each of its thread
blocks that is done with the expert.
"""

from __future__ import annotations

import operator

import torch

import expertd
from deep_ep._arguments import refusal, require
from deep_ep._streams import Gpu

# What SGLang leaves to a combine with each form. It passes `num_sms` only with the first.
COMP_SIGNAL_SMS = 3
SRC_SIGNALS_SMS = 32


def signals_for(
    routing: expertd.Handle,
    gpu: Gpu | None,
    *,
    packed_recv_count: torch.Tensor | None,
    comp_signal: torch.Tensor | None,
    block_m: int,
    threshold: int,
    num_sms: int | None,
    src_signals: torch.Tensor | None,
    src_signal_expect_value: int,
) -> expertd.Signals:
    if (comp_signal is None) == (src_signals is None):
        raise expertd.ArgumentError("`overlap` needs either `comp_signal` or `src_signals`")
    experts, device = routing.local_experts, routing.memory.device
    # The handle says which rows are used, so the counts are not read.
    if packed_recv_count is not None:
        counts = _tensor("packed_recv_count", packed_recv_count)
        require("packed_recv_count", counts, torch.int32, (experts,), device)
    if comp_signal is not None:
        rows, value = _positive("block_m", block_m), _positive("threshold", threshold)
        words = _words("comp_signal", comp_signal, experts * -(-routing.capacity // rows), device)
        sms = COMP_SIGNAL_SMS
    else:
        rows, value = 0, _positive("src_signal_expect_value", src_signal_expect_value)
        words, sms = _words("src_signals", src_signals, experts, device), SRC_SIGNALS_SMS
    if num_sms is not None:
        sms = _positive("num_sms", num_sms)
    return expertd.Signals(words, value, rows, 0 if gpu is None else min(sms, gpu.decode_sms))


def _tensor(name: str, given: object) -> torch.Tensor:
    if isinstance(given, torch.Tensor):
        return given
    raise expertd.ArgumentError(
        f"`{name}` is of the type {type(given).__name__}; it must be a tensor"
    )


def _words(name: str, given: object, least: int, device: torch.device) -> torch.Tensor:
    words = _tensor(name, given)
    if (
        words.dtype not in (torch.int32, torch.uint32)
        or words.numel() < least
        or words.device != device
        or not words.is_contiguous()
    ):
        wanted = f"contiguous int32 or uint32 on {device}, with at least {least} elements"
        raise refusal(name, words, wanted)
    return words.view(torch.int32)


def _positive(name: str, given: int) -> int:
    if hasattr(given, "__index__") and 0 < operator.index(given) < 1 << 31:
        return operator.index(given)
    raise expertd.ArgumentError(f"`{name}` is {given!r}; with `overlap` it must be above 0")
