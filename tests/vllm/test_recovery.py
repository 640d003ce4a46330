"""A deployment loses workers under load, and nobody helps it."""

import json
import os
import random
import signal
import statistics
import time

import pytest
import yaml

from conftest import ROOT
from deployment import Deployment, Load, until

RANKS = 4
BLAMING = ("RANK_DIED", "RANK_STOPPED", "RANK_TIMED_OUT", "RANK_MASKED")


class Strikes:
    """Faults of a deployment's workers, each while the others are in the middle of requests."""

    def __init__(self, deployment, delay=lambda: 0):
        self._deployment, self._delay = deployment, delay
        self.ports = dict(enumerate(deployment.rank_ports))
        deployment.check_answers(deployment.rank_ports)
        self._workers = deployment.workers()

    def _strike(self, victim, number, meanwhile=lambda: None):
        """Returns the seconds until all that are left have answered a new request."""
        deployment, examples = self._deployment, self._deployment.model.examples
        earlier = len(deployment.events())
        loads = [Load(port, examples[rank % len(examples)]) for rank, port in self.ports.items()]
        until(lambda: all(load.tokens > 1 for load in loads))
        time.sleep(self._delay())
        began = time.monotonic()
        os.kill(self._workers[victim], number)
        for load in loads:
            load.end()
        meanwhile()
        deployment.check_answers(list(self.ports.values()), tokens=1)
        seconds = time.monotonic() - began
        for load in loads:
            load.check()
        events = deployment.events()[earlier:]
        blamed = [e for e in events if e["kind"].endswith(BLAMING) and not e["bystander"]]
        assert {event["rank"] for event in blamed} == {victim}, blamed
        return seconds

    def kill(self, victim):
        del self.ports[victim]
        return self._strike(victim, signal.SIGKILL)

    def hang(self, victim):
        del self.ports[victim]
        return self._strike(victim, signal.SIGSTOP)

    def stall(self, victim):
        """The worker goes on once the others have given up their step, or soon after the first has.

        Some may need a second timeout to give up, and a worker that stays away so long is killed.
        """
        deployment = self._deployment

        def faults():
            return deployment.log().count("status -> UNHEALTHY")

        earlier, others = faults(), len(self.ports) - 1

        def wake():
            try:
                until(lambda: faults() > earlier)
                latest = time.monotonic() + 2
                until(lambda: faults() >= earlier + others or time.monotonic() > latest)
                why = json.loads(deployment.ask("why"))
            finally:
                os.kill(self._workers[victim], signal.SIGCONT)
            gone = self._workers.keys() - self.ports.keys()
            assert {culprit["rank"] for culprit in why["culprits"]} - gone == {victim}, why

        return self._strike(victim, signal.SIGSTOP, wake)


def test_the_charts_example_outlives_two_workers(model, tmp_path):
    values = yaml.safe_load((ROOT / "deploy/examples/recovery.yaml").read_text())
    command = values["server"]["command"]
    assert command[:2] == ["expertctl", "run"]
    assert command[-5:-2] == ["--", "vllm", "serve"]
    with Deployment(model, tmp_path, RANKS) as deployment:
        deployment.serve(run=command[2:-5])
        deployment.await_ready()
        strikes = Strikes(deployment)
        # Rank 0 also holds vLLM's store and its coordinator.
        for victim in (2, 0):
            assert strikes.kill(victim) < 25, "somebody has waited for the timeout"
            assert f"rank {victim} has lost a worker, as the daemon reports" in deployment.log()
        deployment.check_answers(2 * [deployment.port])
        assert deployment.stop() == [0]


@pytest.mark.slow
def test_a_worker_that_hangs_for_good_is_left_out(model, tmp_path):
    with Deployment(model, tmp_path, 3) as deployment:
        deployment.serve(run=["--survive=1", "--timeout=8s"])
        deployment.await_ready()
        Strikes(deployment).hang(1)
        assert "scaling down by rank 1\n" in deployment.log()


@pytest.mark.slow
def test_a_rank_of_two_workers_is_lost_with_either(model, tmp_path):
    with Deployment(model, tmp_path, 2) as deployment:
        deployment.serve("--tensor-parallel-size=2", run=["--survive=1", "--timeout=30s"])
        deployment.await_ready()
        deployment.check_answers(deployment.rank_ports)
        load = Load(deployment.rank_ports[0], model.examples[0])
        until(lambda: load.tokens > 1)
        os.kill(deployment.workers()[3], signal.SIGKILL)
        load.end()
        load.check()
        assert "scaling down by rank 1\n" in deployment.log()


@pytest.mark.slow
def test_servers_that_were_started_one_by_one_recover_while_idle(model, tmp_path):
    flags = ["--enable-expert-parallel", "--enable-fault-tolerance", "--enable-eplb"]
    flags += ['--eplb-config={"num_redundant_experts": 2, "rebalance": false}']
    with Deployment(model, tmp_path, 3) as deployment:
        for rank, port in enumerate(deployment.rank_ports):
            deployment.serve(*flags, f"--data-parallel-rank={rank}", run=["--name=moe"], port=port)
        urls = [f"http://127.0.0.1:{port}" for port in deployment.rank_ports]
        deployment.expertctl("recover", "--name=moe", *urls)
        deployment.await_ready(*deployment.rank_ports)
        deployment.check_answers(deployment.rank_ports)
        until(lambda: "following 3 servers" in deployment.log())
        time.sleep(5)
        os.kill(deployment.workers()[0], signal.SIGKILL)
        until(lambda: "serving again" in deployment.log())
        deployment.check_answers(deployment.rank_ports[1:])


@pytest.mark.slow
def test_kills_and_stalls_at_seeded_moments(model, tmp_path_factory, pytestconfig, capsys):
    """Each start takes one stall, and kills until one rank is left."""
    dice = random.Random(pytestconfig.getoption("--seed"))
    kills, stalls, ranks = map(pytestconfig.getoption, ("--kills", "--stalls", "--ranks"))
    seconds, loads = [], []
    while len(seconds) < kills or stalls:
        faults = min(ranks - 1, kills - len(seconds)) * ["kill"]
        if stalls:
            stalls -= 1
            # It needs a second rank to wait.
            faults.insert(dice.randrange(min(len(faults) + 1, ranks - 1)), "stall")
        with Deployment(model, tmp_path_factory.mktemp("faults"), ranks) as deployment:
            deployment.serve(run=[f"--survive={ranks - 1}", "--timeout=8s"])
            deployment.await_ready()
            strikes = Strikes(deployment, delay=dice.random)
            for fault in faults:
                victim = dice.choice(sorted(strikes.ports))
                took = getattr(strikes, fault)(victim)
                loads.append(os.getloadavg()[0])
                seconds += [took] if fault == "kill" else []
                with capsys.disabled():
                    print(f"\n{fault} of rank {victim}: {took:.2f} s, load {loads[-1]:.1f}", end="")
    if seconds:
        with capsys.disabled():
            print(f"\nkills: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
