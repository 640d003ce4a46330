"""The Hugging Face example, run as its reader would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_moe.py"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize(
    ("device", "model"), [("cpu", "small"), pytest.param("cuda", "qwen3-30b", marks=needs_gpu)]
)
def test_logits_match_the_single_process_model(device: str, model: str) -> None:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    environment.pop("EXPERTD_SOCKET", None)
    # No timeout, which would kill ranks with kernels running: each of their waits has its own.
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--device", device, "--model", model],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    matched = re.findall(rf"^rank (\d): logits match .* on {device}", done.stdout, re.MULTILINE)
    assert sorted(matched) == ["0", "1", "2", "3"]
