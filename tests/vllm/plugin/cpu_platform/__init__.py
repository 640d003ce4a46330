"""A platform plugin on which vLLM's wheel for CUDA runs with no GPU.

That wheel has no CPU kernels, so PyTorch stands in for attention and for the experts. All that
meets expertd is vLLM's own: the scheduler, the GPU model runner with its Triton kernels
interpreted, the all-to-all managers, the code around dispatch and combine, and fault tolerance.
"""


def name():
    return "cpu_platform.platform.Platform"
