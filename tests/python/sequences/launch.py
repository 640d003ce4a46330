"""Runs sequences in new processes, and ends them all when one fails."""

import collections
import contextlib
import datetime
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from mps import uses_mps

# After a failure, the other ranks have this long to say what they saw.
GRACE_SECONDS = 2
# The least time that ranks get to import their module and make the buffers.
START_SECONDS = 90


class Launch:
    """Runs `sequences`, which are of one variant, until `deadline` by the monotonic clock.

    Afterwards `failure` is None, or says where each rank was. `began` is whether the buffers were
    made, and `ended` counts the sequences that all ranks finished.
    """

    def __init__(self, sequences, ranks, device, deadline, patience):
        self._sequences, self._ranks, self._device = sequences, ranks, device
        self._deadline, self._patience = deadline, patience
        self._calls = ["making the buffers"] * ranks
        self._results = [collections.deque() for _ in range(ranks)]
        self._causes = []
        self.began, self.ended = False, 0

    @property
    def failure(self):
        if not self._causes:
            return None
        calls = [f"rank {rank} was last at: {call}" for rank, call in enumerate(self._calls)]
        return "\n".join([*self._causes, *calls])

    def results(self):
        """Yields each sequence as it ends, with the ranks' traces and their failed checks."""
        with tempfile.TemporaryDirectory() as folder:
            processes, pipes = self._start(f"file://{folder}/store")
            try:
                yield from self._listen(pipes)
            finally:
                for process in processes:
                    if not uses_mps():
                        process.kill()
                    process.join()

    def _start(self, store):
        context, processes, pipes = multiprocessing.get_context("fork"), [], {}
        sys.stdout.flush()
        for rank in range(self._ranks):
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=self._serve, args=(rank, store, theirs)))
            processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        return processes, pipes

    def _listen(self, pipes):
        while pipes:
            patience = self._patience if self.began else max(self._patience, START_SECONDS)
            ready = wait(pipes, GRACE_SECONDS if self._causes else patience)
            if not ready:
                self._causes = self._causes or [f"no call ended for {patience:g} s"]
                return
            for pipe in ready:
                if not self._take(pipe, pipes[pipe]):
                    del pipes[pipe]
            while all(self._results):
                results = [each.popleft() for each in self._results]
                self.ended += 1
                yield self._sequences[self.ended - 1], *zip(*results, strict=True)

    def _take(self, pipe, rank):
        """Reads one message, and returns whether more will follow."""
        try:
            subject, content = pipe.recv()
        except (EOFError, OSError):
            subject, content = "failure", "its process ended"
        if subject == "call":
            self._calls[rank], self.began = content, True
        elif subject == "result":
            self._results[rank].append(content)
        elif subject == "failure":
            self._causes.append(f"rank {rank} failed at {self._calls[rank]}: {content}")
        return subject in ("call", "result")

    def _serve(self, rank, store, pipe):
        try:
            self._run_rank(rank, store, pipe)
            pipe.send(("end", None))
        except BaseException:
            pipe.send(("failure", traceback.format_exc()))
            if uses_mps() and torch.cuda.is_initialized():
                with contextlib.suppress(RuntimeError):
                    torch.cuda.synchronize()
            # DeepEP's destructors would wait for the other ranks, or abort.
            os._exit(1)

    def _run_rank(self, rank, store, pipe):
        # Not at the top: a process that has imported DeepEP cannot fork one that uses CUDA.
        from sequences.buffers import Buffers
        from sequences.runner import run_sequence

        torch.set_num_threads(1)
        timeout = datetime.timedelta(seconds=self._patience + START_SECONDS)
        dist.init_process_group("gloo", store, timeout, self._ranks, rank)
        device = torch.device("cpu")
        if self._device == "cuda":
            device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
        variant = self._sequences[0].variant
        buffers = Buffers(device, variant, announce=lambda call: pipe.send(("call", call)))
        for sequence in self._sequences:
            late = torch.tensor(int(time.monotonic() > self._deadline))
            dist.all_reduce(late)
            if late:
                break
            pipe.send(("result", run_sequence(sequence, buffers)))
        buffers.destroy()
