"""vLLM's CPU worker, with the stand-ins in place before it loads the model."""

# It must come first, since it replaces PyTorch's streams and events.
from vllm.v1.worker import cpu_worker  # isort: skip

import torch
from triton.runtime import interpreter
from vllm import _cpu_ops
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.router import base_router

from cpu_platform import attention, elastic, experts


def _replace_kernels():
    # vLLM would take a worker's GPU for a NUMA node.
    cpu_worker.get_worker_memory_nodes = lambda gpus: [0]
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    utils.check_cpu_sgl_kernel = lambda *_: False
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = attention.write
    _cpu_ops.cpu_attention_with_kv_cache = attention.attend
    unquantized_fused_moe_method.select_unquantized_moe_backend = experts.select
    base_router.eplb_map_to_physical_and_record = experts.choose_replicas


def _replace_cuda():
    """The managers name the device outright."""
    zeros = torch.zeros

    def zeros_on_the_host(*shape, device=None, **options):
        return zeros(*shape, device="cpu" if device == "cuda" else device, **options)

    torch.zeros = zeros_on_the_host
    torch.cuda.is_current_stream_capturing = lambda: False
    # PyTorch 2.11 lacks it, and vLLM calls it as it ends.
    torch.accelerator.empty_host_cache = lambda: None


def _mend_the_interpreter():
    """Triton 3.6 takes int() of an array of one element, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patch_further(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_further


class Worker(cpu_worker.CPUWorker):
    def __init__(self, vllm_config, *arguments, **keywords):
        _replace_kernels()
        _replace_cuda()
        _mend_the_interpreter()
        if vllm_config.parallel_config.enable_elastic_ep:
            elastic.install()
        super().__init__(vllm_config, *arguments, **keywords)
