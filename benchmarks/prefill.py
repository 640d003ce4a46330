"""Prefill through `deep_ep`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

import deep_ep
from batch import Batch
from case import Case, Results
from timing import Time, device_time, idle_host_time, line_up


def prefill(case: Case) -> Results:
    deep_ep.Buffer.set_num_sms(case.sms)
    buffer = deep_ep.Buffer(dist.group.WORLD, 10**9, explicitly_destroy=True)
    for tokens in case.tokens:
        times = time_prefill(case, buffer, Batch.make(case, tokens))
        yield {"tokens": tokens, **times}
    line_up()
    buffer.destroy()


def time_prefill(case: Case, buffer: deep_ep.Buffer, batch: Batch) -> dict[str, float]:
    def dispatch(x: Any, config: deep_ep.Config) -> Any:
        to_ranks, _, to_experts, in_rank, _ = buffer.get_dispatch_layout(batch.ids, case.experts)
        return buffer.dispatch(
            x,
            num_tokens_per_rank=to_ranks,
            num_tokens_per_expert=to_experts,
            is_token_in_rank=in_rank,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            config=config,
        )

    def best(call: Callable[[deep_ep.Config], object]) -> Time:
        fastest = min(configs, key=lambda config: device_time(partial(call, config), 10).p50)
        return device_time(partial(call, fastest))

    # DeepEP's time depends on the chunk size, so each direction takes its best.
    configs = [deep_ep.Config(case.sms, chunk, 256) for chunk in (4, 8, 16, 32)]
    rows, ids, weights, _, handle, _ = dispatch(batch.x, configs[0])
    first = dist.get_rank() * case.local_experts
    y = batch.run_experts(rows, ids, weights, first)
    batch.check(buffer.combine(y, handle, config=configs[0])[0], 0.01)

    fp8 = batch.as_fp8()
    return {
        **best(lambda config: dispatch(fp8, config)).named("dispatch"),
        **best(lambda config: buffer.combine(y, handle, config=config)).named("combine"),
        "host_dispatch": idle_host_time(lambda: dispatch(fp8, configs[0])),
        "host_combine": idle_host_time(lambda: buffer.combine(y, handle, config=configs[0])),
    }
