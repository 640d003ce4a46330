"""Gives the CPU the all-to-all backends that vLLM offers only with CUDA."""

import importlib

import torch.distributed as dist
from vllm.distributed.device_communicators import all2all
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import all2all_utils

# For each: its manager, and the module of its prepare and finalize steps.
BACKENDS = {
    "deepep_low_latency": (all2all.DeepEPLLAll2AllManager, "deepep_ll"),
    "deepep_high_throughput": (all2all.DeepEPHTAll2AllManager, "deepep_ht"),
    "deepep_v2": (all2all.DeepEPV2All2AllManager, "deepep_v2"),
    "nixl_ep": (all2all.NixlEPAll2AllManager, "nixl_ep"),
}


def _import_steps(module):
    """What all2all_utils does for itself on CUDA."""
    steps = importlib.import_module(f"{all2all_utils.__package__}.prepare_finalize.{module}")
    for name, value in vars(steps).items():
        if name.endswith(("PrepareAndFinalize", "_QUANT_BLOCK_SHAPE")):
            setattr(all2all_utils, name, value)


def exchange(group, transfers):
    """Each transfer has whether it sends, a tensor, and a peer."""
    begun = [(group.send if sends else group.recv)([t], peer, 0) for sends, t, peer in transfers]
    for transfer in begun:
        transfer.wait()


class Communicator(CpuCommunicator):
    def __init__(self, *arguments, tcp_store_group=None, **keywords):
        if tcp_store_group is None:
            super().__init__(*arguments, **keywords)
        else:
            # The CPU's own communicator cannot serve the groups of the elastic mode.
            DeviceCommunicatorBase.__init__(self, *arguments, **keywords)
            self.dist_module = dist
        if self.use_all2all:
            manager, module = BACKENDS[self.all2all_backend]
            _import_steps(module)
            # vLLM's check is for the NCCL that DeepEP's own V2 needs, and these workers load none.
            all2all.has_deep_ep_v2 = lambda: True
            self.all2all_manager = manager(self.cpu_group, tcp_store_group)

    def batch_isend_irecv(self, transfers):
        exchange(self.cpu_group, [(t.op is dist.isend, t.tensor, t.group_peer) for t in transfers])
