"""The backend `nixl_ep`, with which vLLM also changes its number of ranks."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import vllm_client
from deployment import START_SECONDS, Deployment, Load
from model import EXPERTS
from test_recovery import Strikes

pytestmark = pytest.mark.slow

BACKEND = "--all2all-backend=nixl_ep"
ELASTIC = ["--enable-expert-parallel", BACKEND, "--enable-eplb", "--enable-elastic-ep"]
# Two ranks then have a slot for every expert, and no more.
SLOTS = 2


def test_outlives_a_worker(model, tmp_path):
    with Deployment(model, tmp_path, 3) as deployment:
        deployment.serve(BACKEND, run=["--survive=1"])
        deployment.await_ready()
        assert Strikes(deployment).kill(1) < 25, "somebody has waited for the timeout"


def test_grows_after_a_shrink(model, tmp_path):
    with Deployment(model, tmp_path, 3) as deployment:
        ports = deployment.rank_ports
        balancing = {"num_redundant_experts": 3 * SLOTS - EXPERTS, "use_async": False}

        def serve(rank, **variables):
            flags = [f"--data-parallel-rank={rank}", f"--eplb-config={json.dumps(balancing)}"]
            return deployment.serve(*ELASTIC, *flags, port=ports[rank], **variables)

        def scale(old, new):
            def ask(port):
                body = {"new_data_parallel_size": new}
                with vllm_client.request(port, "/scale_elastic_ep", body, START_SECONDS):
                    pass

            with ThreadPoolExecutor(old) as pool:
                list(pool.map(ask, ports[:old]))

        # A forked engine would keep the port at which rank 0 later waits for new ranks.
        serve(0, VLLM_WORKER_MULTIPROC_METHOD="spawn")
        serve(1)
        last = serve(2)
        deployment.await_ready(*ports)
        deployment.check_answers(ports)
        before = deployment.workers()

        scale(3, 2)
        deployment.check_answers(2 * ports[:2])
        last.send_signal(signal.SIGTERM)
        last.wait(120)
        deployment.processes.remove(last)

        load = Load(ports[0], model.examples[0])
        serve(2, VLLM_ELASTIC_EP_SCALE_UP_LAUNCH="1")
        scale(2, 3)
        deployment.await_ready(*ports)
        load.end()
        load.check()
        deployment.check_answers(ports)

        # The first two workers and their group have lasted throughout.
        after = deployment.workers()
        assert [after[rank] == before[rank] for rank in range(3)] == [True, True, False]
        (group,) = json.loads(deployment.ask("status"))["groups"]
        assert [rank["masked"] for rank in group["ranks"]] == [""] * 3
        assert int(group["events"]["resets"]) == 1
