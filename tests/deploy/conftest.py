import os
import shutil
import subprocess

import pytest
from chart import ROOT

BUILD = ROOT / "build"


@pytest.fixture(scope="session")
def build():
    """The build folder, for tests that make namespaces and change users."""
    if os.geteuid() != 0 or subprocess.run(["unshare", "-mnpif", "true"], check=False).returncode:
        pytest.skip("needs root, with the right to make namespaces")
    return BUILD


@pytest.fixture(scope="session")
def image(build, tmp_path_factory):
    """What the image adds to Debian, to be mounted at /usr/local, and the example worker."""
    prefix = tmp_path_factory.mktemp("image")
    subprocess.run(["cmake", "--install", build, "--prefix", prefix], check=True)
    shutil.copy(build / "bin/example_worker", prefix / "bin")
    launcher = shutil.copy(build / "bin/with-ipc-lock", prefix / "bin")
    subprocess.run(["/usr/sbin/setcap", "cap_ipc_lock=ep", launcher], check=True)
    subprocess.run(["chmod", "-R", "a+rX", prefix], check=True)
    return prefix
