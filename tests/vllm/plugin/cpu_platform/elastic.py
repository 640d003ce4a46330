"""What vLLM's elastic mode does with NCCL, over gloo. Its groups are in no registry of PyTorch."""

import torch
from vllm.distributed import stateless_coordinator
from vllm.distributed.elastic_ep import elastic_execute
from vllm.distributed.eplb import eplb_communicator, eplb_state
from vllm.v1.worker.workspace import init_workspace_manager

from cpu_platform.communicator import Communicator, exchange


class _ExpertMover(eplb_communicator.TorchDistGlooStagedEplbCommunicator):
    def execute(self):
        moves, self._ops = self._ops, []
        exchange(self._cpu_group, [(kind == "send", *rest) for kind, *rest in moves])


def install():
    init_workspace_manager(torch.device("cpu"))
    torch.Event.elapsed_time = lambda *_: 0.0
    stateless_coordinator.CudaCommunicator = Communicator
    eplb_state.create_eplb_communicator = lambda group, *_, **__: _ExpertMover(group.cpu_group)
    elastic_execute.kernel_warmup = lambda *_, **__: None
