"""The daemon placement works on the caller's own GPU memory, whoever has allocated it."""

import ctypes
import os
import tempfile
import time

import pytest
import torch

from mps import uses_mps
from programs import daemon_at, start_python
from ranks import RANKS, environment

pytestmark = pytest.mark.only("cuda")

TOKENS, HIDDEN = 8, 512
NOBODY = 65534


def churn(folder, expandable, calls, **settings):
    """Has no limit of its own, which would kill the ranks. Their waits are all bounded."""
    source = f"import os, churn; os.environ.update({settings}); churn.main({calls})"
    with environment(PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}"):
        assert start_python(source, folder).wait() == 0


@pytest.mark.parametrize("expandable", [False, True])
def test_memory_comes_and_goes_between_calls(device, tmp_path, expandable):
    churn(tmp_path, expandable, 10_000 if uses_mps() else 600)


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
@pytest.mark.parametrize("expandable", [False, True])
@pytest.mark.kills
def test_the_daemon_may_be_another_user_in_other_namespaces(device, tmp_path, expandable):
    prefix = f"""unshare --pid --ipc --fork --kill-child --mount-proc
        setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups --pdeathsig=KILL"""
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        settings = {"EXPERTD_SOCKET": f"{folder}/socket", "EXPERTD_DAEMON_UID": str(NOBODY)}
        with daemon_at(f"{folder}/socket", prefix=prefix.split()):
            churn(tmp_path, expandable, 200, **settings)


class Sleeper:
    """Memory that is unmapped and comes back at its address, as that of vLLM's sleep mode does."""

    BYTES = 64 << 20

    def __init__(self, exportable):
        self._driver, self._exportable = ctypes.CDLL("libcuda.so.1"), exportable
        self._size, self._address = ctypes.c_size_t(self.BYTES), ctypes.c_uint64()
        self._call("cuMemAddressReserve", ctypes.byref(self._address), self._size, *self._zeros(3))
        self.wake()
        self.__cuda_array_interface__ = {
            "shape": (self.BYTES,),
            "typestr": "|u1",
            "data": (self._address.value, False),
            "version": 3,
        }

    def wake(self):
        pinned = on_device = 1
        device, handle = torch.cuda.current_device(), ctypes.c_uint64()
        properties = (ctypes.c_int32 * 8)(pinned, int(self._exportable), on_device, device)
        zero = ctypes.c_uint64()
        self._call("cuMemCreate", ctypes.byref(handle), self._size, properties, zero)
        self._call("cuMemMap", self._address, self._size, zero, handle, zero)
        self._call("cuMemRelease", handle)
        read_write = (ctypes.c_int32 * 3)(on_device, device, 3)
        self._call("cuMemSetAccess", self._address, self._size, read_write, ctypes.c_size_t(1))

    def sleep(self):
        torch.cuda.synchronize()
        self._call("cuMemUnmap", self._address, self._size)

    @staticmethod
    def _zeros(count):
        return [ctypes.c_uint64()] * count

    def _call(self, name, *arguments):
        assert getattr(self._driver, name)(*arguments) == 0, name


@pytest.mark.parametrize("exportable", [False, True])
def test_calls_and_graphs_follow_memory_that_is_replaced(rank, exportable):
    with rank.join(placement="daemon") as group:
        memory = Sleeper(exportable)
        rows = torch.as_tensor(memory, device=rank.device).view(torch.bfloat16).view(-1, HIDDEN)
        x, out = rows[:TOKENS], rows[TOKENS : 2 * TOKENS]
        ids = torch.full((TOKENS, 1), (rank.index + 1) % RANKS, device=rank.device)

        def layer():
            got = group.dispatch_by_expert(x, ids, RANKS, TOKENS)
            group.combine(got.x, got.handle, out=out)

        layer()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            layer()
        for value, run in enumerate([layer, graph.replay] * 3, 1):
            memory.sleep()
            memory.wake()
            x.fill_(value)
            run()
            assert torch.equal(out, x)
        layer()
        torch.cuda.synchronize()
        rank.gather(None)
        time.sleep(1)
        before = torch.cuda.mem_get_info()[0]
        rank.gather(None)
        memory.sleep()
        rank.gather(None)
        time.sleep(1)
        assert torch.cuda.mem_get_info()[0] - before >= RANKS * Sleeper.BYTES
        rank.gather(None)


def test_a_graph_outlasts_a_reset(rank):
    with rank.join(placement="daemon") as group:
        x = torch.ones(TOKENS, HIDDEN, dtype=torch.bfloat16, device=rank.device)
        ids = torch.full((TOKENS, 1), (rank.index + 1) % RANKS, device=rank.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = group.dispatch_by_expert(x, ids, RANKS, TOKENS)
            out = group.combine(got.x, got.handle).x
        for value in range(3):
            x.fill_(value)
            graph.replay()
            assert torch.equal(out, x)
            group.reset()
