"""A client of MPS that ends while it has a kernel running takes all others with it."""

import os
from pathlib import Path


def uses_mps():
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
