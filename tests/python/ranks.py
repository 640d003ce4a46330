"""Worker processes that last for the whole session, since each takes seconds to import torch."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import traceback
import uuid
from unittest import mock

import torch
import torch.distributed as dist

import deep_ep
import expertd

RANKS = 3
TEST_SECONDS = 120
WAIT_SECONDS = 30


class Rank:
    """One worker, on one device. Tests share its group and its buffer."""

    def __init__(self, device):
        self.index = dist.get_rank()
        self.device = torch.device(device)
        self.world = dist.group.WORLD

    def join(self, **options):
        return expertd.Group(self.world, device=self.device, **{"slot_bytes": 1 << 20, **options})

    def new_buffer(self, prefill_bytes=4 << 20, decode_bytes=16 << 20, **options):
        return deep_ep.Buffer(
            self.world, prefill_bytes, decode_bytes, True, explicitly_destroy=True, **options
        )

    def new_elastic(self, **options):
        shape = {"num_max_tokens_per_rank": 24, "hidden": 512, "num_topk": 4}
        return deep_ep.ElasticBuffer(self.world, device=self.device, **shape, **options)

    @functools.cached_property
    def elastic(self):
        return self.new_elastic()

    @functools.cached_property
    def group(self):
        return self.join(heap_bytes=4 << 20)

    @functools.cached_property
    def buffer(self):
        return self.new_buffer()

    def gather(self, value):
        values = [None] * RANKS
        dist.all_gather_object(values, value)
        return values

    def check(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        for shared in ("group", "buffer", "elastic"):
            if shared in vars(self):
                getattr(self, shared).check()


def environment(**variables):
    return mock.patch.dict(os.environ, variables)


def isolate(folder):
    """Keeps a process from any daemon that the machine runs."""
    for name in [name for name in os.environ if name.startswith("EXPERTD_")]:
        if name != "EXPERTD_TEST_PLACEMENT":
            del os.environ[name]
    if placement := os.environ.get("EXPERTD_TEST_PLACEMENT"):
        os.environ["EXPERTD_PLACEMENT"] = placement
    os.environ["EXPERTD_TIMEOUT"] = str(WAIT_SECONDS)
    expertd._daemon.DEFAULT_SOCKET = f"{folder}/default.sock"


def serve(index, ranks, folder, store, connection):
    isolate(folder)
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    timeout = datetime.timedelta(seconds=WAIT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, index)
    rank_on = functools.cache(Rank)
    while job := connection.recv():
        test, device, arguments = job
        try:
            test(rank_on(device), **arguments)
            rank_on(device).check()
            connection.send(None)
        except BaseException:
            # Leaving at once also ends the waits of the peers.
            connection.send(f"rank {index}: {traceback.format_exc()}")
            break
    dist.destroy_process_group()


class Pool:
    def __init__(self, folder, ranks=RANKS):
        self._folder, self._ranks = folder, ranks
        self._workers = []

    def run(self, test, device, arguments):
        """Returns the failures. After any, the next test gets new workers."""
        if not self._workers:
            self._start()
        for _, connection in self._workers:
            connection.send((test, device, arguments))
        failures = [failure for _, pipe in self._workers if (failure := self._outcome(pipe))]
        if failures:
            self.stop()
        return failures

    def stop(self):
        workers, self._workers = self._workers, []
        for _, connection in workers:
            with contextlib.suppress(OSError):
                connection.send(None)
        for process, _ in workers:
            # Every wait of a kernel has ended long before this gives up.
            process.join(TEST_SECONDS)
            process.kill()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = self._folder / uuid.uuid4().hex
        for index in range(self._ranks):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=serve, args=(index, self._ranks, self._folder, store, theirs)
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    @staticmethod
    def _outcome(connection):
        try:
            return connection.recv() if connection.poll(TEST_SECONDS) else "a worker hangs"
        except (EOFError, OSError):
            return "a worker died"
