"""`expertctl run` and `expertctl recover`, with no vLLM. tests/vllm has the real one."""

import contextlib
import datetime
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from expertd._library import NATIVE
from expertd.serving import Refusal, vllm_plugin
from expertd.serving.vllm_command import VllmCommand
from programs import daemon_at, eventually, start_python

CLIENT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "vllm_client.py"))


def expertctl(*words, **variables):
    environment = os.environ | {"EXPERTD_PYTHON": sys.executable} | variables
    return subprocess.Popen(
        [NATIVE / "bin" / "expertctl", *map(str, words)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_run_becomes_the_command_with_our_modules_before_deepeps(tmp_path):
    (tmp_path / "deep_ep").mkdir()
    (tmp_path / "deep_ep" / "__init__.py").touch()
    source = (
        "import deep_ep, json, os, sys\n"
        "names = 'EXPERTD_SOCKET', 'EXPERTD_TIMEOUT', 'EP_DISABLE_GIN'\n"
        "settings = [os.environ[name] for name in names]\n"
        "print(json.dumps([os.getpid(), hasattr(deep_ep, 'Buffer'), settings, sys.argv[1:]]))\n"
        "sys.exit(7)"
    )
    words = ["[1,2]", "--", "--help", "", "run", "%%", "a b"]
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = [f"--socket={tmp_path}/s", "--timeout=1m"]
    process = expertctl("run", *flags, "--", sys.executable, "-c", source, *words, PYTHONPATH=path)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 7, errors
    assert json.loads(output) == [process.pid, True, [f"{tmp_path}/s", "60", "1"], words]


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["run"], 2, "-- COMMAND is required"),
        (["run", "--", "/no/such/program"], 127, "cannot run /no/such/program"),
        (["run", "--survive=1", "--", "true"], 2, "vllm serve MODEL"),
        (["recover", "--name=moe", "host:8000"], 2, "not the address of a server"),
    ],
)
def test_a_bad_command_line_is_refused(words, status, complaint):
    process = expertctl(*words)
    assert complaint in process.communicate(timeout=120)[1]
    assert process.returncode == status


def vllm(tmp_path, *flags):
    (tmp_path / "config.json").write_text('{"text_config": {"n_routed_experts": 256}}')
    return VllmCommand.recognise(["/bin/vllm", "serve", str(tmp_path), *flags])


def test_the_backend_is_added_only_where_the_user_has_chosen_none(tmp_path):
    assert vllm(tmp_path, "-ep").with_backend()[-1] == "--all2all-backend=deepep_low_latency"
    for flags in (["-dp", "2"], ["-ep", "--all2all_backend", "nixl_ep"], ["-ep", "--config=f"]):
        assert vllm(tmp_path, *flags).with_backend()[3:] == flags


def test_each_rank_gets_its_port_its_gpus_and_the_users_settings(tmp_path):
    flags = ["-dp", "4", "--tensor_parallel_size=2", "--port", "9000", "--seed", "5"]
    flags += ["--eplb-config.window_size", "7", '--fault-tolerance-config={"a": 1}']
    flags += ["--device-ids=7,6,5,4,3,2,1,0", "--cpu-distributed-timeout-seconds=3"]
    words = vllm(tmp_path, *flags).for_each_rank(1, 10)[2]
    assert words[3:8] == ["-dp", "4", "--tensor_parallel_size=2", "--seed", "5"]
    pairs = [word.split("=", 1) for word in words[8:] if "=" in word]
    given = dict(pairs)
    assert len(given) == len(pairs)
    assert (given["--port"], given["--device-ids"]) == ("9003", "3,2")
    assert (given["--data-parallel-rank"], given["--cpu-distributed-timeout-seconds"]) == ("2", "3")
    # Six GPUs hold 256 experts in 43 slots each.
    balancing = {"window_size": 7, "rebalance": False, "num_redundant_experts": 8 * 43 - 256}
    assert json.loads(given["--eplb-config"]) == balancing
    tolerance = json.loads(given["--fault-tolerance-config"])
    assert (tolerance["a"], tolerance["request_failure_policy"]) == (1, "recompute")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--data-parallel-size above 1"),
        (["-dp", "two"], "must be a positive number"),
        (["-dp=2", "-dpn", "0"], "expertctl recover"),
        (["-dp=2", "--all2all-backend=deepep_v2"], "and not deepep_v2"),
        (["-dp=2", "--device-ids=0"], "names 1 of 2"),
        (["-dp=2", "--eplb-config=4"], "must be a JSON object"),
        (["-dp=2", "--hf-config-path=/proc"], "give --eplb-config.num_redundant_experts"),
    ],
)
def test_what_cannot_survive_is_refused(tmp_path, flags, complaint):
    with pytest.raises(Refusal, match=complaint):
        vllm(tmp_path, *flags).for_each_rank(1, 10)


class Survivor:
    """`expertctl run --survive` with three fake servers."""

    def __init__(self, folder, *flags):
        self.folder, self.socket = folder, folder / "expertd.sock"
        self.port, *self.ports = CLIENT["free_ports"](4)
        (folder / "vllm").symlink_to(Path(__file__).with_name("fake_vllm.py"))
        (folder / "config.json").write_text('{"num_experts": 6}')
        (folder / "instructions").touch()
        self.process = expertctl(
            *("run", f"--socket={self.socket}", "--survive=1", "--timeout=2s", "--"),
            *(sys.executable, folder / "vllm", "serve", folder, "-dp=3", "--api-key=secret"),
            *("--host=127.0.0.1", f"--port={self.port}", *flags),
        )

    def await_ready(self):
        assert "3 ranks serve on port" in self.process.stderr.readline()
        self.pids = [self.get(port)["pid"] for port in self.ports]

    def get(self, port, path="/"):
        with CLIENT["request"](port, path) as response:
            return json.load(response)

    def recovery(self):
        """Waits for it, and returns the instruction, the ranks removed and those that were told."""
        assert any("serving again" in line for line in self.process.stderr)
        file = self.folder / "instructions"
        orders = list(map(json.loads, file.read_text().splitlines()))
        file.write_text("")
        ranks = {order.pop("rank") for order in orders}
        assert all(order == orders[0] for order in orders)
        return orders[0]["instruction"], orders[0]["params"].get("removed_dp_ranks"), ranks

    def servers_end(self):
        return eventually(lambda: not any(map(CLIENT["is_ready"], self.ports)))


@contextlib.contextmanager
def surviving(folder, *flags):
    with daemon_at(folder / "expertd.sock"):
        survivor = Survivor(folder, *flags)
        with survivor.process:
            try:
                yield survivor
            finally:
                survivor.process.terminate()


def test_a_stall_is_retried_a_death_scaled_down_and_one_port_serves_throughout(tmp_path):
    with surviving(tmp_path) as run:
        run.await_ready()
        assert {run.get(run.port)["rank"] for _ in range(9)} == {0, 1, 2}
        run.get(run.ports[1], "/fault")
        assert run.recovery() == ("retry", None, {0, 1, 2})
        os.kill(run.pids[0], signal.SIGKILL)
        assert run.recovery() == ("scale_down", [0], {1, 2})
        assert {run.get(run.port)["rank"] for _ in range(9)} == {1, 2}
        run.get(run.ports[2], "/hang")
        assert run.recovery() == ("scale_down", [2], {1})
        assert not CLIENT["is_ready"](run.ports[2])
        run.process.terminate()
        assert run.process.wait(60) == 0
        assert run.servers_end()


def test_a_stop_that_was_asked_for_succeeds_although_a_server_fails_in_it(tmp_path):
    with surviving(tmp_path, "--rank-that-stops-badly=1") as run:
        run.await_ready()
        run.process.terminate()
        assert run.process.wait(60) == 0
        assert run.servers_end()
        told = re.findall(r"rank (\d) has stopped with status (\d+)", run.process.stderr.read())
        assert told == [("1", "1")]


def test_only_a_death_in_the_deployments_own_groups_counts(tmp_path):
    def join_and_die(name):
        source = (
            "import expertd, os\n"
            f"os.environ['EXPERTD_SOCKET'] = {str(run.socket)!r}\n"
            "rank = int(os.fork() == 0)\n"
            f"group = expertd.Group({name!r}, rank, 2, device='cpu')\n"
            "group.barrier()\n"
            "os._exit(0) if rank else os.wait()\n"
            "group.close()"
        )
        assert start_python(source, tmp_path).wait(120) == 0

    with surviving(tmp_path) as run:
        run.await_ready()
        variables = Path(f"/proc/{run.pids[0]}/environ").read_text().split("\0")
        (name,) = (v.partition("=")[2] for v in variables if v.startswith("EXPERTD_GROUP_NAME="))
        join_and_die(f"{name}-other-decode-0123abcd-0")
        run.get(run.ports[0], "/fault")
        assert run.recovery() == ("retry", None, {0, 1, 2})
        join_and_die(f"{name}-decode-0123abcd-0")
        assert run.recovery() == ("scale_down", [1], {0, 2})


@pytest.mark.parametrize("end", ["failed recovery", "failed start", "killed"])
def test_no_server_is_left_behind(tmp_path, end):
    with surviving(tmp_path, *["--failing-rank=2"] * (end == "failed start")) as run:
        if end != "failed start":
            run.await_ready()
            (tmp_path / "refuse").touch()
            os.kill(run.process.pid if end == "killed" else run.pids[1], signal.SIGKILL)
        assert run.process.wait(120) == {"failed recovery": 1, "failed start": 9, "killed": -9}[end]
        assert run.servers_end()
        assert ("no room" in run.process.stderr.read()) == (end == "failed recovery")


@pytest.mark.only("cpu")
@pytest.mark.parametrize("forked", [False, True])
def test_a_rank_that_hangs_up_ends_the_wait_of_its_peers(rank, forked):
    group = dist.new_group(backend="gloo")
    # Like a forked worker, this child holds every socket of its parent.
    held = [int(fd) for fd in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{fd}")]
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=held if forked else ())
    began = time.monotonic()
    if group.rank() == 0:
        time.sleep(0.2)
        vllm_plugin.hang_up(group)
    else:
        with pytest.raises(RuntimeError):
            group.recv([torch.zeros(1)], 0, 0).wait(datetime.timedelta(seconds=20))
    assert time.monotonic() - began < 19
    dist.barrier()
    child.communicate()
    dist.destroy_process_group(group)
