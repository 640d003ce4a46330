"""What the installed wheel promises. These skip when the modules come from a checkout."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import expertd

NATIVE = Path(expertd.__file__).resolve().parent / "_native"
RUNTIMES = re.compile(r"lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+)\.so")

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


def test_one_wheel_serves_every_python(wheel: importlib.metadata.Distribution) -> None:
    assert re.findall(r"^Tag: (\w+-\w+)-", wheel.read_text("WHEEL"), re.MULTILINE) == ["cp310-abi3"]


@pytest.mark.parametrize("file", ["bin/expertd", "bin/expertctl", "lib/libexpertd.so"])
def test_only_the_language_runtimes_come_from_the_system(file: str) -> None:
    needed = re.findall(r"(\S+) => (\S+)", output_of("ldd", NATIVE / file))
    bundled = {name: path for name, path in needed if not RUNTIMES.match(name)}
    assert bundled
    for name, path in bundled.items():
        assert name.startswith("libexpertd")
        assert Path(path).resolve().parent == NATIVE / "lib"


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
