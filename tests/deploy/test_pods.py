"""The daemon and its workers in the containers that the chart describes, on the CPU backend."""

import base64
import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import yaml
from chart import FRAGILE_VARIABLES, containers, render
from pods import Pod
from waiting import eventually

BENCH = ["expertctl", "bench", "--ranks=2", "--tokens=8", "--hidden=256", "--json"]
IPC_LOCK = 1 << 14


def rank(pod, number, **options):
    return pod.start("server", "example_worker", str(number), "2", **options)


def came_back_right(worker):
    return "all 4 tokens came back right" in worker.output()


def status(daemon):
    return json.loads(daemon.exec("expertctl", "status", "--json").stdout)


def await_group(daemon):
    eventually(lambda: status(daemon).get("groups"), "a rank to join")


def proc_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {line.split(":")[0]: line.split()[1:] for line in lines}


def descendants(pid):
    for file in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in file.read_text().split():
            yield child
            yield from descendants(child)


@pytest.fixture
def pod(image, tmp_path):
    with Pod(render("sidecar"), image, tmp_path) as pod:
        yield pod


def test_ranks_meet_with_only_the_sockets_folder_in_common(pod):
    daemon = pod.start_daemon()
    first = rank(pod, 0)
    await_group(daemon)
    pids = (os.getpid(), daemon.pid, first.pid)
    for kind in ("pid", "ipc", "mnt"):
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in pids}) == 3
    assert [proc_status(pid)["Uid"][0] for pid in pids] == ["0", "65532", "1000"]
    assert [int(proc_status(pid)["CapEff"][0], 16) for pid in pids[1:]] == [0, 0]
    mounts = [{mount["name"] for mount in each.spec["volumeMounts"]} for each in (daemon, first)]
    assert mounts[0] & mounts[1] == {"expertd-socket"}
    assert daemon.probe("livenessProbe")
    assert daemon.probe("readinessProbe")

    assert came_back_right(rank(pod, 1))
    assert came_back_right(first)


@pytest.mark.parametrize(
    "way", ["--placement=inline", "--placement=daemon", "--placement=daemon --entry=grpc"]
)
def test_bench_is_verified(pod, way):
    pod.start_daemon()
    output = pod.start("server", *BENCH, "--iterations=5", *way.split()).output()
    assert json.loads(output.splitlines()[-1])["verified"] is True


def test_another_user_is_refused(pod):
    pod.start_daemon()
    assert "1001" in rank(pod, 0, user=1001).output(status=1)


def test_termination_drains(pod):
    daemon = pod.start_daemon()
    server = pod.start("server", *BENCH, "--seconds=600", "--iterations=1000000")
    eventually(lambda: "dispatch" in daemon.exec("expertctl", "status").stdout, "traffic")
    daemon.signal(signal.SIGTERM)
    eventually(lambda: not daemon.probe("readinessProbe"), "the pod to turn unready")
    assert daemon.probe("livenessProbe")
    assert "is stopping" in rank(pod, 0).output(status=1)
    assert server.process.poll() is None

    server.signal(signal.SIGINT)
    server.output(status=130)
    daemon.output()


def test_the_recovery_example_can_run_and_hears_of_a_death(image, tmp_path):
    """The image has no Python, so echo shows what that would be given. tests/vllm runs the rest."""
    with Pod(render("recovery"), image, tmp_path) as pod:
        daemon = pod.start_daemon()
        command = containers(pod.template)["server"]["command"]
        given = pod.start("server", "env", "EXPERTD_PYTHON=echo", *command).output()
        assert "--survive=2" in given
        assert given.endswith(" run vllm serve Qwen/Qwen3-30B-A3B --data-parallel-size=8\n")

        events = pod.start("server", "expertctl", "events", "--json")
        eventually(lambda: "FOLLOWING" in events.log.read_text(), "the stream")
        workers = pod.start("server", *BENCH, "--seconds=600", "--iterations=1000000")
        eventually(lambda: "dispatch" in daemon.exec("expertctl", "status").stdout, "traffic")
        workers.signal(signal.SIGKILL)
        eventually(lambda: "RANK_DIED" in events.log.read_text(), "word of the death")


def tls_secret(folder, name):
    """The Secret `certificates`, whose certificate has one DNS name and is its own authority."""
    command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /O=test
                  -addext subjectAltName=DNS:{name} -keyout key -out certificate"""
    subprocess.run(command.split(), cwd=folder, check=True)
    files = {"tls.crt": "certificate", "tls.key": "key", "ca.crt": "certificate"}
    data = {
        key: base64.b64encode((folder / file).read_bytes()).decode() for key, file in files.items()
    }
    secret = {"kind": "Secret", "metadata": {"name": "certificates"}, "data": data}
    return f"\n---\n{yaml.dump(secret)}"


@pytest.mark.parametrize("variant", ["own-secret", "tls"])
def test_a_group_spans_two_pods(image, tmp_path, variant):
    text = render(variant) + tls_secret(tmp_path, "*.moe-pods.serving.svc")
    with Pod(text, image, tmp_path, 0) as leader, Pod(text, image, tmp_path, 1) as other:
        names = {
            f"{each.fields['metadata.name']}.moe-pods{domain}": each.address
            for each in (leader, other)
            for domain in ("", ".serving.svc")
        }
        leader.connect(other, names)
        # The leader comes last, as it may in a cluster.
        daemon = other.start_daemon()
        second = other.start("server", "example_worker", "$(NODE_RANK)", "$(NODES)")
        await_group(daemon)
        leader.start_daemon()
        first = leader.start("server", "example_worker", "$(NODE_RANK)", "$(NODES)")
        assert came_back_right(first)
        assert came_back_right(second)


def worker_pod(host, image, folder, index):
    """A pod that has the socket's folder of its host's DaemonSet."""
    pod = Pod(render("sidecar"), image, folder, index)
    (pod.folder / "expertd-socket").rmdir()
    (pod.folder / "expertd-socket").symlink_to(host.folder / "expertd-socket")
    return pod


def test_a_group_spans_two_hosts_of_a_daemonset_under_tls(image, tmp_path):
    text = render("daemonset-tls") + tls_secret(tmp_path, "expertd.example")
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(Pod(text, image, tmp_path, i)) for i in (0, 1)]
        hosts[0].connect(hosts[1], {})
        command = ["env", f"EXPERTD_RENDEZVOUS={hosts[0].address}:7400", "example_worker"]
        workers = []
        for number, host in enumerate(hosts):
            host.start_daemon()
            pod = stack.enter_context(worker_pod(host, image, tmp_path, 2 + number))
            workers.append(pod.start("server", *command, str(number), "2"))
        assert all(map(came_back_right, workers))


def test_a_daemonset_serves_two_pods_and_its_engines_get_ipc_lock_and_variables(image, tmp_path):
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(Pod(render("daemonset-peers"), image, tmp_path))
        daemon = host.start_daemon()
        pods = [stack.enter_context(worker_pod(host, image, tmp_path, i)) for i in (1, 2)]
        first = rank(pods[0], 0)

        def engines():
            found = map(proc_status, descendants(daemon.pid))
            return [each for each in found if each["Name"] == ["expertd-engine"]]

        (engine,) = eventually(engines, "an engine")
        assert (engine["Uid"][0], int(engine["CapEff"][0], 16)) == ("65532", IPC_LOCK)
        entries = Path(f"/proc/{engine['Pid'][0]}/environ").read_text().split("\0")[:-1]
        environment = dict(entry.split("=", 1) for entry in entries)
        assert environment.items() >= FRAGILE_VARIABLES.items()
        assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")
        assert came_back_right(rank(pods[1], 1, user=1000680000))
        assert came_back_right(first)
