"""The two commands. expertctl checks their flags, and then becomes this program."""

from __future__ import annotations

import argparse
import os
import secrets
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from expertd import _daemon, _settings
from expertd.errors import Error
from expertd.serving import DROPINS, Failure, Refusal, note
from expertd.serving.balancer import Balancer
from expertd.serving.driver import Driver
from expertd.serving.events import Events
from expertd.serving.processes import Processes, Signalled
from expertd.serving.vllm_api import Server
from expertd.serving.vllm_command import VllmCommand

GROUP_NAME = "EXPERTD_GROUP_NAME"


def _prepare_environment(options: argparse.Namespace) -> None:
    os.environ.pop("EXPERTD_PYTHON", None)
    # An empty entry would put the working folder on the path.
    paths = [str(DROPINS), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # vLLM otherwise refuses deepep_v2 unless the worker's own NCCL has GIN, which we do not use.
    os.environ.setdefault("EP_DISABLE_GIN", "1")
    if options.socket:
        os.environ["EXPERTD_SOCKET"] = os.path.abspath(options.socket)
    if options.name:
        os.environ[GROUP_NAME] = options.name
    if options.timeout:
        os.environ["EXPERTD_TIMEOUT"] = f"{options.timeout:g}"


def _become(words: Sequence[str]) -> NoReturn:
    # Python ignores these, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(words[0], list(words))


def _supervise(command: VllmCommand, losses: int, timeout: float) -> int:
    """Runs a server for each rank, behind one port, and recovers them from their faults."""
    commands = command.for_each_rank(losses, timeout)
    # The random part keeps the groups apart from those of other runs on the same daemon.
    name = f"{os.environ.get(GROUP_NAME) or 'vllm'}-{secrets.token_hex(3)}"
    servers = [Server(url, command.api_key, trusted=True) for url in command.rank_urls()]
    balancer = Balancer(command.host, command.port)
    daemon = _daemon.Daemon(_daemon.shared_socket(None), name, timeout)
    os.environ.update({"EXPERTD_SOCKET": daemon.socket, GROUP_NAME: name})
    with Events(daemon.socket, name, command.workers) as events, Processes(commands) as processes:
        try:
            processes.pass_signals_on()
            driver = Driver(servers, events, timeout, processes.kill, balancer.route_to)
            while not driver.all_answer():
                if (status := processes.first_exit()) is not None:
                    note("a server has ended before all were ready, so the others are stopped")
                    return status or 1
            balancer.listen()
            note(f"{len(servers)} ranks serve on port {command.port}, and may lose {losses}")
            driver.run()
        except Signalled:
            # Servers that stop together see their peers vanish in the middle of a step, so one
            # that fails now does not make the stop a failure.
            for rank, status in processes.wait().items():
                if status:
                    note(f"the server of rank {rank} has stopped with status {status}")
            return 0


def _run(options: argparse.Namespace, timeout: float) -> int:
    _prepare_environment(options)
    command = VllmCommand.recognise(options.words)
    if command and (options.survive or command.tolerates_faults):
        # After a death vLLM discards the step and resets, so waiting for a survivor gains nothing.
        os.environ.setdefault("EXPERTD_REGROUP", "0.2")
    try:
        if not options.survive:
            _become(command.with_backend() if command else options.words)
        if command is None:
            raise Refusal("--survive needs a command of the form `vllm serve MODEL ...`")
        return _supervise(command, options.survive, timeout)
    except OSError as error:
        note(f"cannot run {options.words[0]}: {error.strerror}")
        # As a shell does.
        return 127 if isinstance(error, FileNotFoundError) else 126


def _recover(options: argparse.Namespace, timeout: float) -> int:
    servers = [Server(url, os.environ.get("VLLM_API_KEY")) for url in options.words]
    with Events(options.socket, options.name, options.workers) as events:
        driver = Driver(servers, events, timeout)
        driver.await_start()
        note(f"following {len(servers)} servers")
        driver.run()


def main() -> int:
    parser = argparse.ArgumentParser("expertctl")
    parser.add_argument("command", choices=["run", "recover"])
    parser.add_argument("--socket")
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--survive", type=int)
    parser.add_argument("--name")
    parser.add_argument("--workers", type=int)
    # What follows the command's name is the user's, and is not parsed.
    end = 1 + next(index for index, word in enumerate(sys.argv) if word in ("run", "recover"))
    options = parser.parse_args(sys.argv[1:end], argparse.Namespace(words=sys.argv[end:]))
    try:
        timeout = _settings.timeout(options.timeout or None) or _daemon.DEFAULT_WAIT
        return (_run if options.command == "run" else _recover)(options, timeout)
    except (Refusal, Failure, Error) as error:
        note(str(error))
        return 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
