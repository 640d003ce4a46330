"""What the installed wheel promises. These skip when the modules come from a checkout."""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

import expertd

NATIVE = Path(expertd.__file__).resolve().parent / "_native"
# What the manylinux standard promises of every system.
SYSTEM = re.compile(r"lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+|z)\.so")

USE_GRPCIO = """
import concurrent.futures, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", echo)])
server.add_insecure_port("unix:echo.sock")
server.start()
with grpc.insecure_channel("unix:echo.sock") as channel:
    assert channel.unary_unary("/Test/Echo")(b"row", timeout=30) == b"row"
server.stop(None).wait()
print("grpcio")
"""
USE_EXPERTD = """
import expertd, os, torch
with expertd.Group(f"wheel-{os.getpid()}", 0, 1, device="cpu") as group:
    x = torch.randn(3, 16).bfloat16()
    received = group.dispatch(x, torch.zeros(3, 1, dtype=torch.int64), 2)
    assert torch.equal(group.combine(received.x, received.handle).x, x)
print("expertd")
"""
# expertd imports torch, so only this puts the library first.
LOAD_LIBRARY = f"import ctypes; ctypes.CDLL({str(NATIVE / 'lib' / 'libexpertd.so')!r})\n"


@pytest.fixture(autouse=True)
def wheel() -> importlib.metadata.Distribution:
    for found in importlib.metadata.distributions(name="expertd", path=[str(NATIVE.parents[1])]):
        return found
    pytest.skip("expertd is not installed from the wheel; run scripts/test-python")


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "EXPERTD_SOCKET"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def script(wheel: importlib.metadata.Distribution, name: str) -> Path:
    (entry,) = (f for f in wheel.files if f.name == name and "_native" not in f.parts)
    # pip's --target moves scripts into the target, and leaves their old paths in the record.
    moved = NATIVE.parents[1] / "bin" / name
    return moved if moved.exists() else Path(entry.locate())


def test_one_wheel_serves_every_python_on_systems_as_old_as_this_one(
    wheel: importlib.metadata.Distribution,
) -> None:
    tags = re.findall(r"^Tag: (.+)", wheel.read_text("WHEEL"), re.MULTILINE)
    assert tags
    for tag in tags:
        matched = re.fullmatch(rf"cp310-abi3-manylinux_2_(\d+)_{platform.machine()}", tag)
        assert matched, tag
        assert int(matched[1]) <= int(platform.libc_ver()[1].split(".")[1])


def test_it_asks_for_what_ranks_need_to_meet(wheel: importlib.metadata.Distribution) -> None:
    """Every environment of the tests has NumPy anyway, so no other test would miss it."""
    assert {re.match(r"\w+", line)[0] for line in wheel.requires} == {"numpy", "torch"}


@pytest.mark.parametrize(
    "file", ["bin/expertd", "bin/expertctl", "lib/libexpertd.so", "../_binding.abi3.so"]
)
def test_only_what_manylinux_promises_comes_from_the_system(file: str) -> None:
    needed = re.findall(r"(\S+) => (\S+)", output_of("ldd", NATIVE / file))
    bundled = [Path(path).resolve() for name, path in needed if not SYSTEM.match(name)]
    assert bundled
    assert {path.parent for path in bundled} <= {NATIVE / "lib", NATIVE.parents[1] / "expertd.libs"}


def test_all_code_of_others_has_its_licence(wheel: importlib.metadata.Distribution) -> None:
    notices: dict[str, str] = {}
    for file in wheel.files:
        if file.parts[1:2] == ("licenses",):
            notices[file.parts[2]] = notices.get(file.parts[2], "") + file.read_text()
    inventory = json.loads(wheel.read_text("sboms/auditwheel.cdx.json"))
    bundled = {component["name"] for component in inventory["components"]} - {"expertd"}
    assert bundled
    static = {"libgrpc-dev", "libssl-dev", "libc-ares-dev", "zlib1g-dev"}
    headers = {"libcli11-dev", "libfabric-dev", "libibverbs-dev", "apache-tvm-ffi"}
    assert bundled | static | headers <= notices.keys()
    # Debian's own notice only refers to this text.
    assert "TERMS AND CONDITIONS FOR USE, REPRODUCTION" in notices["libgrpc-dev"]
    has_cuda = "Build: 0cpu" not in wheel.read_text("WHEEL")
    assert has_cuda == any("cuda" in package for package in notices)


def test_the_library_keeps_its_grpc_to_itself() -> None:
    library = NATIVE / "lib" / "libexpertd.so"
    assert "grpc" not in output_of("ldd", library).replace(str(NATIVE), "")
    symbols = output_of("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    assert {symbol.split("_")[0].lower() for symbol in symbols} == {"expertd"}


@pytest.mark.parametrize("first", ["grpcio", "expertd"])
def test_works_beside_torch_and_grpcio(first: str, tmp_path: Path) -> None:
    if first == "grpcio":
        program, second = 2 * (USE_GRPCIO + USE_EXPERTD), "expertd"
    else:
        program, second = LOAD_LIBRARY + 2 * (USE_EXPERTD + USE_GRPCIO), "grpcio"
    assert output_of(sys.executable, "-c", program, cwd=tmp_path).split() == 2 * [first, second]


def test_an_installed_deepep_keeps_its_files_and_its_name(
    wheel: importlib.metadata.Distribution, tmp_path: Path
) -> None:
    assert not {file.parts[0] for file in wheel.files} & {"deep_ep", "nixl_ep", "nixl_ep.py"}
    for name in ("expertd", "deep_ep.py"):
        (tmp_path / name).symlink_to(NATIVE.parents[1] / name)
    ask = [sys.executable, "-c", "import deep_ep.utils; print(hasattr(deep_ep, 'Buffer'))"]
    assert output_of(*ask, cwd=tmp_path) == "True\n"
    (tmp_path / "deep_ep").mkdir()
    for name in ("__init__.py", "utils.py"):
        (tmp_path / "deep_ep" / name).touch()
    assert output_of(*ask, cwd=tmp_path) == "False\n"
    beside = ["env", f"PYTHONPATH={tmp_path}", script(wheel, "expertctl"), "run", "--"]
    assert output_of(*beside, *ask) == "True\n"


def test_vllm_finds_the_plugin(wheel: importlib.metadata.Distribution) -> None:
    (plugin,) = wheel.entry_points.select(group="vllm.general_plugins", name="expertd")
    assert callable(plugin.load())


def test_the_daemon_is_a_script(wheel: importlib.metadata.Distribution) -> None:
    assert "--socket" in output_of(script(wheel, "expertd"), "--help")


def test_expertctl_benches_with_the_bundled_daemon(wheel: importlib.metadata.Distribution) -> None:
    shape = ["--ranks=2", "--tokens=4", "--hidden=256", "--experts=8"]
    assert "verified" in output_of(script(wheel, "expertctl"), "bench", "--backend=cpu", *shape)
