"""Runs a pod's containers as a kubelet would, from the rendered spec.

A pod has a network of its own. A container has its own PID, IPC and mount namespaces, its user and
capabilities, and of the host only /usr and /etc, read-only, with the image's files at /usr/local.
"""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

from chart import ROOT, containers, objects, pod_of
from waiting import eventually

PATH = "/usr/local/bin:/usr/bin:/bin"


def environment_of_image():
    """The variables that the Dockerfile sets in its target `cuda`."""
    stage = (ROOT / "Dockerfile").read_text().split(" AS cuda\n")[1].split("\nFROM ")[0]
    settings = re.findall(r"^ENV (\w+)=(\S+)$", stage, re.MULTILINE)
    return {"PATH": PATH} | {name: value.replace("$PATH", PATH) for name, value in settings}


class Pod(contextlib.ExitStack):
    def __init__(self, text, image, folder, index=0):
        super().__init__()
        self.template = pod_of(text)
        self.spec = self.template["spec"]
        self.image = image
        self.folder = folder / f"pod-{index}"
        self.address = f"192.0.2.{index + 1}"
        self.fields = {
            "metadata.name": f"moe-{index}",
            "metadata.namespace": "serving",
            "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
            "spec.nodeName": f"host-{index}",
            "status.podIP": self.address,
        }
        self.folder.mkdir()
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n")
        for volume in self.spec["volumes"]:
            self._make_volume(volume, objects(text))

        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._network = self.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        self._network.stdout.readline()
        self.in_network = ["nsenter", "--net", f"--target={self._network.pid}"]
        self._ip("link set lo up")

    def _make_volume(self, volume, items):
        folder = self.folder / volume["name"]
        folder.mkdir()
        folder.chmod(0o777 if "emptyDir" in volume else 0o755)
        for item in items:
            name = volume.get("secret", {}).get("secretName")
            if (item["kind"], item["metadata"]["name"]) != ("Secret", name):
                continue
            (folder / "..data").mkdir(0o755)
            for key, value in item["data"].items():
                file = folder / "..data" / key
                file.write_bytes(base64.b64decode(value))
                os.chown(file, 0, self.spec["securityContext"]["fsGroup"])
                file.chmod(volume["secret"]["defaultMode"])
                (folder / key).symlink_to(f"..data/{key}")

    def _ip(self, words):
        subprocess.run([*self.in_network, "ip", *words.split()], check=True)

    def connect(self, other, names):
        """Joins two pods by a cable, and lets both resolve `names`, a dict of addresses."""
        self._ip(f"link add eth0 type veth peer eth0 netns {other._network.pid}")
        for pod in (self, other):
            pod._ip(f"address add {pod.address}/24 dev eth0")
            pod._ip("link set eth0 up")
            with (pod.folder / "hosts").open("a") as hosts:
                hosts.writelines(f"{address} {name}\n" for name, address in names.items())

    def start(self, name, *command, user=None):
        """Starts a container, with its own command unless one is given."""
        container = Container(self, containers(self.template)[name], command, user)
        self.callback(container.remove)
        return container

    def start_daemon(self):
        if "own-socket-folder" in containers(self.template):
            self.start("own-socket-folder").output()
        daemon = self.start("expertd")

        def started():
            assert daemon.process.poll() is None, daemon.log.read_text()
            return daemon.probe("startupProbe")

        eventually(started, "the startup probe")
        return daemon


class Container:
    def __init__(self, pod, spec, command, user):
        self.spec = spec
        environment = environment_of_image()
        for entry in spec.get("env", []):
            field = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            environment[entry["name"]] = pod.fields[field] if field else entry["value"]
        command = [
            re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word)
            for word in command or spec["command"] + spec.get("args", [])
        ]

        security = spec["securityContext"]
        added = security["capabilities"].get("add", [])
        self._become = [
            *("env", "-i", *(f"{name}={value}" for name, value in environment.items())),
            *("setpriv", "--no-new-privs", "--inh-caps=-all", "--ambient-caps=-all"),
            f"--reuid={user or security['runAsUser']}",
            f"--regid={user or security['runAsGroup']}",
            f"--groups={pod.spec['securityContext']['fsGroup']}",
            ",".join(["--bounding-set=-all", *(f"+{name.lower()}" for name in added)]),
        ]

        mounts = ["--ro-bind", "/usr", "/usr", "--ro-bind", "/etc", "/.etc", "--tmpfs", "/etc"]
        for name in ("ld.so.cache", "nsswitch.conf", "passwd", "alternatives"):
            mounts += ["--symlink", f"/.etc/{name}", f"/etc/{name}"]
        for name in ("bin", "lib", "lib64"):
            mounts += ["--symlink", f"usr/{name}", f"/{name}"]
        mounts += ["--ro-bind", pod.folder / "hosts", "/etc/hosts", "--proc", "/proc"]
        mounts += ["--dev", "/dev", "--ro-bind", "/sys", "/sys", "--perms", "1777", "--dir", "/tmp"]
        for mount in spec["volumeMounts"]:
            path = Path(mount["mountPath"])
            mounts += ["--perms", "0755", "--dir", path.parent]
            mounts += ["--ro-bind" if mount.get("readOnly") else "--bind"]
            mounts += [pod.folder / mount["name"], path]
        # bwrap mounts nosuid, which voids a file's capabilities.
        mounts += ["--ro-bind", pod.image, "/usr/local"]
        remount = ["sh", "-c", 'mount -o remount,bind,ro,suid /usr/local && exec "$@"', "sh"]
        if security.get("readOnlyRootFilesystem"):
            mounts += ["--remount-ro", "/"]

        self.log = pod.folder / f"{spec['name']}-{len(list(pod.folder.iterdir()))}.log"
        reader, writer = os.pipe()
        isolation = ["--unshare-pid", "--unshare-ipc", "--as-pid-1", "--cap-add", "ALL"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [
                    *(*pod.in_network, "bwrap", *isolation, "--info-fd", str(writer), *mounts),
                    *(*remount, *self._become, *command),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
            )
        os.close(writer)
        with open(reader) as info:
            self.pid = json.load(info)["child-pid"]
        self._pidfd = os.pidfd_open(self.pid)

    def exec(self, *command):
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--pid", "--ipc", "--net", "--root"]
        return subprocess.run(
            [*enter, *self._become, *command],
            capture_output=True,
            text=True,
            check=False,
            timeout=120,
        )

    def probe(self, kind):
        return self.exec(*self.spec[kind]["exec"]["command"]).returncode == 0

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def output(self, status=0):
        """Waits for the end, which must be with that status."""
        assert self.process.wait(120) == status, self.log.read_text()
        return self.log.read_text()

    def remove(self):
        self.signal(signal.SIGKILL)
        self.process.wait()
        os.close(self._pidfd)
        print(f"{self.log}:\n{self.log.read_text()}")
