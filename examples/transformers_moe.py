"""Runs a Hugging Face mixture-of-experts model with its experts spread over worker processes.

Each worker has a prompt of its own. It first computes the logits alone, with the whole model. Then
it drops all but its share of the experts, computes them again through expertd, and compares.
The weights are random, so nothing is downloaded.
"""

import argparse
import tempfile
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.nn.functional import linear, silu
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import expertd

MODELS: dict[str, dict[str, Any]] = {
    "small": {
        "hidden_size": 128,
        "moe_intermediate_size": 64,
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        "initializer_range": 0.08,
    },
    "qwen3-30b": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
}
# The two runs round their BF16 sums in different orders.
TOLERANCE = 0.03


class SpreadExperts(nn.Module):
    """Takes the place of a layer's experts, and keeps only this rank's."""

    def __init__(self, whole: Any, group: expertd.Group) -> None:
        super().__init__()
        self.group = group
        self.experts = len(whole.down_proj)
        mine = list(group.local_experts(self.experts))
        self.gate_up, self.down = whole.gate_up_proj[mine], whole.down_proj[mine]

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        received = self.group.dispatch(x, ids, self.experts, weights=weights.float())
        assert received.ids is not None and received.weights is not None
        sums = torch.zeros_like(received.x, dtype=torch.float32)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up, self.down, strict=True)):
            rows, choices = torch.where(received.ids == expert)
            gate, up = linear(received.x[rows], gate_up).chunk(2, dim=1)
            y = linear(silu(gate) * up, down)
            sums.index_add_(0, rows, y * received.weights[rows, choices, None])
        return self.group.combine(sums.bfloat16(), received.handle).x


def run(model: Any, prompt: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's logits, and the experts that it chose in all layers."""
    chosen = []
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, inputs: chosen.append(inputs[1].sort().values)
        )
        for layer in model.model.layers
    ]
    logits = model(prompt[None], use_cache=False).logits[0].float()
    for hook in hooks:
        hook.remove()
    return logits, torch.cat(chosen, dim=1)


@torch.inference_mode()
def compare(args: argparse.Namespace, group: expertd.Group) -> str:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(num_hidden_layers=2, norm_topk_prob=True, **MODELS[args.model])
    with group.device:
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="eager"
        ).eval()
    torch.manual_seed(1 + group.rank)
    prompt = torch.randint(config.vocab_size, (args.tokens + group.rank,), device=group.device)

    expected, expected_experts = run(model, prompt)
    for layer in model.model.layers:
        layer.mlp.experts = SpreadExperts(layer.mlp.experts, group)
    logits, experts = run(model, prompt)
    group.synchronize()

    # Rounding in the first layer can tip a near tie in the second layer's router.
    alike = (experts == expected_experts).all(dim=1)
    errors = ((logits - expected).norm(dim=1) / expected.norm(dim=1))[alike]
    if len(errors) < 0.75 * len(prompt):
        raise RuntimeError(f"only {len(errors)} of {len(prompt)} tokens chose the same experts")
    if not errors.max() < TOLERANCE:
        raise RuntimeError(f"a token's logits are off by {errors.max():.2%}")
    return (
        f"rank {group.rank}: logits match within {errors.max():.2%} on {group.device}, "
        f"for the {len(errors)} of {len(prompt)} tokens that chose the same experts"
    )


def worker(rank: int, args: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", store, timedelta(minutes=5), args.ranks, rank)
    torch.set_num_threads(max(1, torch.get_num_threads() // args.ranks))
    if args.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    assert dist.group.WORLD is not None
    with expertd.Group(dist.group.WORLD, device=args.device) as group:
        print(compare(args, group) + "\n", end="", flush=True)
        dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="small", help="whose layer sizes to use")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128, help="in rank 0's prompt")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = args, f"file://{folder}/store"
        ranks = spawn(worker, arguments, args.ranks, join=False)  # type: ignore[no-untyped-call]
        # ranks.join() kills the rest when one fails, and under MPS that can fault the whole GPU.
        for process in ranks.processes:
            process.join()
        ranks.join()


if __name__ == "__main__":
    main()
