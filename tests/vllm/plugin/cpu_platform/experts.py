"""The experts, for each of the forms in which a backend delivers rows."""

import torch
from torch.nn import functional
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedMoeBackend

Format = modular_kernel.FusedMoEActivationFormat


def _expert(rows, gate_and_up, down):
    gate, up = (rows.float() @ gate_and_up.float().T).chunk(2, dim=1)
    return (functional.silu(gate) * up) @ down.float().T


def _yes(*_):
    return True


class _Experts(modular_kernel.FusedMoEExpertsModular):
    _supports_activation = staticmethod(_yes)
    _supports_current_device = staticmethod(_yes)
    _supports_no_act_and_mul = staticmethod(_yes)
    _supports_parallel_config = staticmethod(_yes)
    _supports_quant_scheme = staticmethod(_yes)


class ByToken(_Experts):
    """A row for each token, which is weighted and summed over this rank's experts."""

    @staticmethod
    def activation_format():
        return Format.Standard

    def finalize_weight_and_reduce_impl(self):
        return topk_weight_and_reduce.TopKWeightAndReduceNoOP()

    def workspace_shapes(self, rows, _, hidden, *__, **___):
        return (0,), (0,), (rows, hidden)

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
        local = topk_ids if expert_map is None else expert_map[topk_ids.long()]
        sums = torch.zeros_like(output, dtype=torch.float32)
        for expert, weights in enumerate(zip(w1, w2, strict=True)):
            chosen = (local == expert) & (topk_ids >= 0)
            tokens = chosen.any(dim=1)
            share = torch.where(chosen, topk_weights, 0).sum(dim=1, keepdim=True)
            sums[tokens] += share[tokens] * _expert(hidden_states[tokens], *weights)
        output.copy_(sums)


class ByPaddedToken(ByToken):
    @staticmethod
    def activation_format():
        return Format.PaddedStandard


class ByExpert(_Experts):
    """A block of rows for each expert. Combine applies the weights."""

    @staticmethod
    def activation_format():
        return Format.BatchedExperts

    def finalize_weight_and_reduce_impl(self):
        return topk_weight_and_reduce.TopKWeightAndReduceDelegate()

    def workspace_shapes(self, _, __, hidden, topk, experts, local_experts, *___, **____):
        return (0,), (0,), (local_experts, self.num_dispatchers * self.max_num_tokens, hidden)

    def apply(self, output, hidden_states, w1, w2, expert_tokens_meta, **_):
        for expert, rows in enumerate(expert_tokens_meta.expert_num_tokens.tolist()):
            if rows:
                output[expert, :rows] = _expert(
                    hidden_states[expert, :rows], w1[expert], w2[expert]
                )


def select(moe_config):
    kinds = (ByToken, ByPaddedToken, ByExpert)
    (kind,) = (k for k in kinds if k.activation_format() == moe_config.activation_format)
    return UnquantizedMoeBackend.CPU, kind


def choose_replicas(topk_ids, logical_to_physical_map, logical_replica_count, **_):
    """Spreads the tokens over each expert's copies, so that every rank's slots get rows."""
    logical = topk_ids.long().clamp(min=0)
    turn = torch.arange(len(logical)).unsqueeze(1) + logical
    physical = logical_to_physical_map[logical, turn % logical_replica_count[logical]]
    return physical.masked_fill(topk_ids < 0, -1).to(topk_ids.dtype)
