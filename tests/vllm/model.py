"""A tiny model, with prompts and Hugging Face's greedy answers to them."""

import copy
from pathlib import Path
from typing import NamedTuple

import torch

import random_moe

EXPERTS, TOP_K = 4, 2
PROMPT_TOKENS, ANSWER_TOKENS = 4, 16


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]


class Model(NamedTuple):
    folder: Path
    examples: list[Example]


def _closest_call(scores, rank):
    """For each prompt, the least gap between the scores of a rank and of the next."""
    best = scores.topk(rank + 1).values
    return ((best[..., rank - 1] - best[..., rank]) / scores.std()).amin(dim=1)


def _needs(model, texts, expert):
    """For each text, whether its answer would be another without the expert."""
    without = copy.deepcopy(model)
    for layer in without.model.layers:
        layer.mlp.experts.down_proj[expert] = 0
    tokens = without(texts[:, :-1]).logits[:, PROMPT_TOKENS - 1 :].argmax(dim=2)
    return (tokens != texts[:, PROMPT_TOKENS:]).any(dim=1)


@torch.no_grad()
def make(folder):
    model = random_moe.new(
        "cpu",
        vocab_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        moe_intermediate_size=32,
        initializer_range=0.05,
    )
    random_moe.save(model, folder)
    model.float()
    prompts = torch.randint(32, (256, PROMPT_TOKENS))
    mask = torch.ones_like(prompts)
    texts = model.generate(prompts, attention_mask=mask, max_new_tokens=ANSWER_TOKENS)
    # The servers compute in BF16. First come the prompts on which rounding is furthest from
    # changing a token or the choice of an expert.
    output = model(texts[:, :-1], output_router_logits=True)
    calls = [_closest_call(output.logits[:, PROMPT_TOKENS - 1 :], 1)]
    calls += [_closest_call(s.view(len(texts), -1, EXPERTS), TOP_K) for s in output.router_logits]
    texts = texts[torch.stack(calls).amin(dim=0).topk(32).indices]
    # An answer must show the loss of any one expert, or the tests would prove nothing.
    for expert in range(EXPERTS):
        texts = texts[_needs(model, texts, expert)]
    examples = [Example(t[:PROMPT_TOKENS], t[PROMPT_TOKENS:]) for t in texts[:4].tolist()]
    assert len(examples) == 4
    return Model(folder, examples)
