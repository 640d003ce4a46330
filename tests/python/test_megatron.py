"""Megatron-Core's MoELayer, from its own package, forward and backward over both interfaces."""

import os
import re

from programs import run_python
from ranks import environment


def test_moe_layer_agrees_with_a_plain_computation(tmp_path):
    source = f"import megatron_layer; megatron_layer.main({str(tmp_path / 'store')!r})"
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    with environment(
        CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME=interface
    ):
        done = run_python(source, tmp_path)
    assert done.returncode == 0, done.stderr
    agreed = re.findall(r"rank (\d): (\w+) agrees", done.stdout)
    assert sorted(agreed) == [(rank, kind) for rank in "01" for kind in ("Buffer", "ElasticBuffer")]
