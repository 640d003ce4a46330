import os

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel's are for CUDA."""

    @classmethod
    def supports_eplb(cls):
        return True

    @classmethod
    def get_device_communicator_cls(cls):
        return "cpu_platform.communicator.Communicator"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "cpu_platform.worker.Worker"
        # vLLM would take these for NUMA nodes.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        # The CPU platform turns it off, and on a GPU it decides in which step a fault shows.
        overlapped = vllm_config.scheduler_config.async_scheduling
        method = os.environ["VLLM_WORKER_MULTIPROC_METHOD"]
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = overlapped
        # It also asks for spawn, with which each process would import vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = method
