"""vLLM under `expertctl run`, on a daemon of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import vllm_client
from expertd._library import NATIVE
from programs import daemon_at

EXPERTCTL = NATIVE / "bin" / "expertctl"
START_SECONDS = 600
VLLM = Path(sys.executable).with_name("vllm")
FLAGS = [
    f"--host={vllm_client.HOST}",
    "--enforce-eager",
    '--compilation-config={"custom_ops": ["none"]}',
    '--kernel-config={"enable_jit_warmup": false}',
    "--max-model-len=64",
    "--max-num-seqs=4",
    "--max-num-batched-tokens=32",
    "--kv-cache-memory-bytes=4000000",
]


def environment(folder):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("EXPERTD_", "VLLM_"))}
    # Compiling vLLM's modules would be most of each start.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = [str(Path(__file__).with_name("plugin")), os.environ.get("PYTHONPATH")]
    return {
        **inherited,
        **vllm_client.OFFLINE,
        "CUDA_VISIBLE_DEVICES": "",
        "EXPERTD_PYTHON": sys.executable,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TRITON_INTERPRET": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_DEEPEP_BUFFER_SIZE_MB": "32",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }


def warm_up(model):
    """Has vLLM compile its modules and inspect the model, or every rank would do both at once."""
    source = "import sys, vllm.config, vllm.entrypoints.cli.serve, cpu_platform.worker\n"
    source += "vllm.config.ModelConfig(sys.argv[1])"
    command = [sys.executable, "-c", source, model.folder]
    subprocess.run(command, env=environment(model.folder.parent), check=True, timeout=START_SECONDS)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} has not come true in {seconds} s"
        time.sleep(0.02)
    return result


def answer(port, prompt, count, on_token=lambda: None):
    """Asks again while the server takes no requests, as a client would."""

    def attempt():
        tokens = []
        try:
            for token in vllm_client.greedy(port, prompt, count):
                tokens.append(token)
                on_token()
        except vllm_client.Unavailable:
            assert not tokens, "a request that had begun was given up"
        return tokens

    return until(attempt)


class Deployment(contextlib.ExitStack):
    """The ports are one for all ranks, and then one for each."""

    def __init__(self, model, folder, ranks):
        super().__init__()
        self.model, self.folder, self.ranks = model, folder, ranks
        self.port, *self.rank_ports, self._rpc_port = vllm_client.free_ports(ranks + 2)
        self.socket = folder / "expertd.sock"
        self._log = folder / "servers.log"
        self.processes = []

    def __enter__(self):
        self.enter_context(daemon_at(self.socket))
        # pytest shows it if the test fails.
        self.callback(lambda: print(self.log()[-200_000:]))
        self.callback(self.stop)
        return self

    def expertctl(self, command, *arguments, **variables):
        with self._log.open("a") as log:
            process = subprocess.Popen(
                [EXPERTCTL, command, f"--socket={self.socket}", *arguments],
                env=environment(self.model.folder.parent) | variables,
                cwd=self.folder,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def serve(self, *flags, run=(), port=None, **variables):
        command = [VLLM, "serve", self.model.folder, *FLAGS, f"--port={port or self.port}"]
        command += [
            f"--data-parallel-size={self.ranks}",
            f"--data-parallel-rpc-port={self._rpc_port}",
        ]
        return self.expertctl("run", *run, "--", *command, *flags, **variables)

    def await_ready(self, *ports):
        def ready():
            assert not any(process.poll() for process in self.processes), "a server has failed"
            time.sleep(0.2)
            return all(map(vllm_client.is_ready, ports or [self.port]))

        until(ready, START_SECONDS)

    def stop(self):
        """Returns the exit statuses."""
        for process in self.processes:
            process.send_signal(signal.SIGTERM)
        return [process.wait(120) for process in self.processes]

    def log(self):
        return self._log.read_text(errors="replace")

    def ask(self, *command):
        command = [EXPERTCTL, *command, "--json", f"--socket={self.socket}"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def events(self):
        return list(map(json.loads, self.ask("events", "--after=0", "--no-follow").splitlines()))

    def workers(self):
        """The process of each rank."""
        joined = (e for e in self.events() if e["kind"] == "EVENT_KIND_RANK_JOINED")
        return {event["rank"]: event["pid"] for event in joined}

    def check_answers(self, ports, tokens=None):
        """All at once, so that the ranks exchange real rows."""

        def check(index, port):
            prompt, expected = self.model.examples[index % len(self.model.examples)]
            assert answer(port, prompt, len(expected[:tokens])) == expected[:tokens]

        with ThreadPoolExecutor(len(ports)) as pool:
            list(pool.map(check, range(len(ports)), ports))


class Load:
    """One client that asks a server again and again, and checks each answer."""

    def __init__(self, port, example):
        self.tokens = 0
        self._port, self._example = port, example
        self._ending = threading.Event()
        self._done = ThreadPoolExecutor(1).submit(self._ask)

    def _ask(self):
        prompt, expected = self._example
        while not self._ending.is_set():
            assert answer(self._port, prompt, len(expected), self._count) == expected

    def _count(self):
        self.tokens += 1

    def end(self):
        self._ending.set()

    def check(self):
        """Waits for the last answer."""
        self._done.result()
