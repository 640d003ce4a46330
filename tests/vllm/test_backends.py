"""Each all-to-all backend that expertd can stand behind, in one `vllm serve` with two ranks."""

import pytest

from deployment import Deployment


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["deepep_low_latency", "deepep_high_throughput", "deepep_v2"])
def test_gives_hugging_faces_tokens(model, tmp_path, backend):
    with Deployment(model, tmp_path, 2) as deployment:
        flags = ["--enable-expert-parallel", f"--all2all-backend={backend}", "--api-server-count=1"]
        deployment.serve(*flags)
        deployment.await_ready()
        deployment.check_answers(4 * [deployment.port])
        assert deployment.workers().keys() == {0, 1}
