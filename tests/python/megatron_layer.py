"""Trains Megatron-Core's MoELayer over `deep_ep` on the CPU, beside a plain computation.

It patches PyTorch for Megatron's sake, so test_megatron.py runs it in a process of its own.
"""

import datetime
import multiprocessing
import typing
from unittest import mock

import torch
import torch.distributed as dist
import typing_extensions
from torch.nn.functional import linear, silu

import deep_ep
from stand_ins import CudaMeansCpu

# This is all that Megatron's MoE layer needs of Python 3.12.
typing.override = typing_extensions.override

from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec  # noqa: E402
from megatron.core.transformer.moe import fused_a2a  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

RANKS, EXPERTS, TOPK, TOKENS = 2, 8, 3, 24
# The second layer is wider, so Megatron replaces its buffer while the first one's handle is live.
HIDDENS, INNER = (256, 512), 32
INTERFACES = {
    "deepep": ("_buffer", deep_ep.Buffer),
    "deepepv2": ("_elastic_buffer", deep_ep.ElasticBuffer),
}
# The layer computes in BF16, and the plain computation in FP32.
TOLERANCE = 0.015


class Problem:
    """All experts' weights and all ranks' tokens, which are the same on every rank."""

    def __init__(self, hidden):
        random = torch.Generator().manual_seed(hidden)

        def draw(*shape, size=1.0):
            return (torch.randn(shape, generator=random) * size).bfloat16().float().requires_grad_()

        self.hidden = hidden
        self.router = draw(EXPERTS, hidden, size=hidden**-0.5)
        self.up = draw(EXPERTS, 2 * INNER, hidden, size=hidden**-0.5)
        self.down = draw(EXPERTS, hidden, INNER, size=INNER**-0.5)
        self.x = draw(RANKS, TOKENS, 1, hidden)
        self.out_grad = draw(RANKS, TOKENS, 1, hidden).detach()

    def solve(self):
        """Runs every expert on every token. The gradients land in the tensors."""
        logits, ids = linear(self.x, self.router).topk(TOPK)
        probs = torch.zeros(*ids.shape[:-1], EXPERTS).scatter(-1, ids, logits.softmax(-1))
        out = 0
        for expert in range(EXPERTS):
            gate, value = linear(self.x, self.up[expert]).chunk(2, -1)
            out = out + linear(silu(gate) * value, self.down[expert]) * probs[..., expert, None]
        out.backward(self.out_grad)
        return out


def new_layer(problem, backend):
    config = TransformerConfig(
        num_layers=1,
        hidden_size=problem.hidden,
        num_attention_heads=4,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_ffn_hidden_size=INNER,
        moe_router_dtype="fp32",
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        expert_model_parallel_size=RANKS,
        gated_linear_unit=True,
        activation_func=silu,
        add_bias_linear=False,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
    )
    build = get_moe_module_spec(use_te=False, num_experts=EXPERTS, moe_grouped_gemm=False)
    layer = build(config=config, layer_number=1)
    with torch.no_grad():
        layer.router.weight.copy_(problem.router)
        for number, expert in local_experts(layer):
            expert.linear_fc1.weight.copy_(problem.up[number])
            expert.linear_fc2.weight.copy_(problem.down[number])
    return layer


def local_experts(layer):
    return zip(layer.local_expert_indices, layer.experts.local_experts, strict=True)


def assert_near(what, got, want):
    error = float((got.detach().float() - want.detach()).norm() / want.detach().norm())
    assert error < TOLERANCE, f"{what} is off by {error:.1%}"


def check_layer(problem, layer, x, out):
    rank = dist.get_rank()
    assert_near("the output", out, problem.solve()[rank])
    assert_near("the tokens' gradient", x.grad, problem.x.grad[rank])
    router_grad = layer.router.weight.grad.float()
    dist.all_reduce(router_grad)
    assert_near("the router's gradient", router_grad, problem.router.grad)
    for number, expert in local_experts(layer):
        up, down = expert.linear_fc1.weight.grad, expert.linear_fc2.weight.grad
        assert_near(f"the first gradient of expert {number}", up, problem.up.grad[number])
        assert_near(f"the second gradient of expert {number}", down, problem.down.grad[number])


def check_backend(backend):
    """Both layers run forward, and then both run backward."""
    rank, passes = dist.get_rank(), []
    for hidden in HIDDENS:
        problem = Problem(hidden)
        layer = new_layer(problem, backend)
        x = problem.x[rank].detach().bfloat16().requires_grad_()
        passes.append((problem, layer, x, layer(x)[0]))
    for problem, layer, x, out in reversed(passes):
        out.backward(problem.out_grad[rank].bfloat16())
        check_layer(problem, layer, x, out)
    name, kind = INTERFACES[backend]
    assert isinstance(getattr(fused_a2a, name), kind)
    print(f"rank {rank}: {kind.__name__} agrees", flush=True)


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=30), RANKS, rank)
    with CudaMeansCpu(), mock.patch("torch.cuda.current_device", return_value="cpu"):
        parallel_state.initialize_model_parallel(expert_model_parallel_size=RANKS)
        for backend in INTERFACES:
            check_backend(backend)
    fused_a2a.reset_fused_a2a_buffers()


def main(store):
    """The ranks are forked, since importing Megatron takes most of the time."""
    start = multiprocessing.get_context("fork").Process
    processes = [start(target=run_rank, args=(rank, store)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))
