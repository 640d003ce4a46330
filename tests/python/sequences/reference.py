"""What DeepEP gives, in plain PyTorch on the CPU."""

import torch

from sequences.draws import FP8


def run_experts(rows, numbers):
    """The stand-in for an expert or a rank: it multiplies by a factor that its number decides."""
    factors = (1 + numbers % 7 / 4) * (1 - 2 * (numbers % 2))
    return (rows.float() * factors[..., None]).bfloat16()


def reached_ranks(ids, local, ranks):
    return (ids[:, :, None] // local == torch.arange(ranks)).any(1)


def expert_counts(ids, experts):
    return torch.bincount(ids[ids >= 0], minlength=experts).int()


def local_ids(ids, local, rank):
    return torch.where(ids // local == rank, ids - rank * local, -1)


def round_up(count, alignment):
    return (count + alignment - 1) // alignment * alignment


def by_expert(ids, local, rank):
    """The local expert, the token and the slot of each row of a rank, in that order."""
    experts = torch.arange(local) + rank * local
    return (ids == experts[:, None, None]).nonzero(as_tuple=True)


def cast_to_fp8(rows, round_scale):
    """Returns the rows, and a scale for each 128 values."""
    blocks = rows.float().unflatten(1, (-1, 128))
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=1e-4)
    scales = largest * torch.tensor(1 / 448)
    factors = torch.tensor(448.0) / largest
    if round_scale:
        mantissas, exponents = torch.frexp(scales)
        scales = torch.exp2(exponents - (mantissas == 0.5).float())
        factors = 1 / scales
    return (blocks * factors).flatten(1).to(FP8), scales.squeeze(2)


def pack_ue8m0(scales):
    return (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)


def terms_of(outputs, used, biases=()):
    """The terms of a combine, as [tokens, terms, hidden]: the outputs in use, and the biases."""
    terms = outputs.float() * used[..., None]
    return torch.cat([terms, *(bias.float()[:, None] for bias in biases)], 1)
