"""Worker processes that a test starts, calls and kills one by one.

They are forked from a process that has imported torch, so each starts at once.
"""

import contextlib
import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

import ranks


def store_at(port):
    timeout = datetime.timedelta(seconds=ranks.WAIT_SECONDS)
    return dist.TCPStore("127.0.0.1", port, timeout=timeout)


def _serve(folder, variables, make, arguments, connection):
    ranks.isolate(folder)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    worker = None
    while job := connection.recv():
        try:
            worker = worker or make(*arguments)
            connection.send((getattr(worker, job[0])(*job[1], **job[2]), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


class Failed(Exception):
    """Holds the traceback of a worker's exception."""


class Crew:
    def __init__(self, folder, may_kill):
        self._folder, self._may_kill, self._workers, self._stores = folder, may_kill, {}, []
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch", "torch.distributed", "unittest.mock"])

    def new_store(self):
        """Returns the port for `store_at`."""
        self._stores.append(dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
        return self._stores[-1].port

    def start(self, rank, make, *arguments, **variables):
        """The worker is `make(rank, *arguments)`, and `variables` go into its environment."""
        assert rank not in self._workers
        ours, theirs = self._context.Pipe()
        given = self._folder, variables, make, (rank, *arguments), theirs
        process = self._context.Process(target=_serve, args=given)
        process.start()
        theirs.close()
        self._workers[rank] = process, ours

    def begin(self, ranks, method, *arguments, **options):
        for rank in ranks:
            self._workers[rank][1].send((method, arguments, options))

    def end(self, among):
        """Returns what the calls that `begin` has made return."""
        pipes = {rank: self._workers[rank][1] for rank in among}
        outcomes = {
            rank: pipe.recv() if pipe.poll(ranks.TEST_SECONDS) else (None, "it hangs")
            for rank, pipe in pipes.items()
        }
        if failures := [f"rank {rank}: {text}" for rank, (_, text) in outcomes.items() if text]:
            raise Failed("\n".join(failures))
        return [result for result, _ in outcomes.values()]

    def call(self, ranks, method, *arguments, **options):
        self.begin(ranks, method, *arguments, **options)
        return self.end(ranks)

    def kill(self, rank):
        assert self._may_kill, "the test lacks the mark `kills`"
        process, _ = self._workers.pop(rank)
        process.kill()
        process.join()

    def stop(self, *among):
        workers = [self._workers.pop(rank) for rank in among or list(self._workers)]
        for _, pipe in workers:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process, _ in workers:
            # Every wait of a kernel has ended long before this gives up.
            process.join(ranks.TEST_SECONDS)
            process.kill()
