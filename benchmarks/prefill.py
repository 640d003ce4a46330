"""Prefill through `deep_ep`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

import deep_ep
from batch import Batch
from case import Case, Results
from timing import Time, device_time, eager_time, idle_host_time, line_up


def prefill(case: Case) -> Results:
    return for_each_batch(case, time_prefill)


def calls(case: Case) -> Results:
    return for_each_batch(case, time_calls)


def for_each_batch(
    case: Case, measure: Callable[[Case, deep_ep.Buffer, Batch], dict[str, float]]
) -> Results:
    deep_ep.Buffer.set_num_sms(case.sms)
    buffer = deep_ep.Buffer(dist.group.WORLD, 10**9, explicitly_destroy=True)
    for tokens in case.tokens:
        times = measure(case, buffer, Batch.make(case, tokens))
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


def time_calls(case: Case, buffer: deep_ep.Buffer, batch: Batch) -> dict[str, float]:
    """The layout call alone, and with its dispatch, with the stream arguments of two servers."""
    fp8, config = batch.as_fp8(), deep_ep.Config(case.sms, 8, 256)

    def layout(as_sglang: bool) -> Any:
        previous = deep_ep.Buffer.capture() if as_sglang else None
        return buffer.get_dispatch_layout(batch.ids, case.experts, previous, as_sglang, as_sglang)

    def dispatch(as_sglang: bool) -> None:
        to_ranks, _, to_experts, in_rank, laid_out = layout(as_sglang)
        event = buffer.dispatch(
            fp8,
            num_tokens_per_rank=to_ranks,
            num_tokens_per_expert=to_experts,
            is_token_in_rank=in_rank,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            config=config,
            previous_event=laid_out if as_sglang else None,
            async_finish=True,
            allocate_on_comm_stream=as_sglang,
        )[5]
        event.current_stream_wait()

    def layout_alone(as_sglang: bool) -> None:
        event = layout(as_sglang)[4]
        if as_sglang:
            event.current_stream_wait()

    dispatch(False)
    return {
        f"{name}_{server}": eager_time(partial(step, server == "sglang")).p50
        for name, step in (("layout", layout_alone), ("dispatch", dispatch))
        for server in ("vllm", "sglang")
    }
