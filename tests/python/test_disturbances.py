"""Signals, `close`, forks and failed allocations, thrown at running calls 10,000 times."""

import contextlib
import functools
import gc
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import expertd
from allocations import after_each_allocation
from programs import eventually
from ranks import RANKS, TEST_SECONDS
from reference import EXPERTS, MAX_TOKENS, Batch, assert_close, assert_same

SEED = 17
ROUNDS = 12
# For each rank and round.
DISTURBANCES = -(-10_000 // (ROUNDS * RANKS))
ENDINGS = "close in a thread", "close in a handler", "Ctrl-C"


class Round:
    """Three threads call one group without a pause, and a fourth disturbs them."""

    def __init__(self, rank, roster, number):
        self.rank, self.batch = rank, Batch(rank, number)
        self.random = random.Random(f"{SEED} {number} {rank.index}")
        self.ending = ENDINGS[number % 3] if number // 3 % RANKS == rank.index else None
        options = {"slot_bytes": 1 << 20, "heap_bytes": 1 << 16, "timeout": 2 * TEST_SECONDS}
        self.group = expertd.Group(roster.renamed(str(number)), device="cpu", **options)
        self.threads = [threading.get_ident()]
        self.failures_due = self.results = self.failed_allocations = self.handled = 0
        self.may_end = False

    def run(self):
        signal.signal(signal.SIGUSR1, self.handle_harmlessly)
        signal.signal(signal.SIGUSR2, self.handle_the_end)
        with ThreadPoolExecutor(3) as pool:
            others = [pool.submit(self.repeat, step) for step in (self.prefill, self.use_the_heap)]
            others.append(pool.submit(self.disturb))
            with contextlib.suppress(KeyboardInterrupt):
                self.repeat(self.decode)
            self.close()
            for other in others:
                other.result()

    def repeat(self, step):
        """Until the round ends. No error may come before that."""
        self.threads.append(threading.get_ident())
        with pytest.raises(expertd.Error) as ended, after_each_allocation(self.fail_if_due):
            while True:
                step()
        assert self.may_end, ended.value

    def decode(self):
        batch, group = self.batch, self.group
        got = again(group.dispatch_by_expert, batch.x, batch.ids, EXPERTS, MAX_TOKENS, split=True)
        got.receive()
        sums = again(group.combine, batch.run_experts(got.x), got.handle, weights=batch.weights)
        assert_close(sums.x, self.layer_output)
        self.results += 1

    def prefill(self):
        try:
            got = again(self.group.dispatch, self.batch.x, self.batch.ids, EXPERTS, lane=1)
        except expertd.OperationError as error:
            if "raised after its count" not in str(error):
                raise
        else:
            assert_same(got.x, self.delivered)
            self.results += 1

    def use_the_heap(self):
        assert self.group.empty((64,), torch.int32).fill_(3).sum() == 192
        self.group.check()

    @functools.cached_property
    def layer_output(self):
        return self.batch.layer_output()

    @functools.cached_property
    def delivered(self):
        return self.batch.delivered(self.batch.all_x)

    def disturb(self):
        try:
            for _ in range(DISTURBANCES):
                choice = self.random.random()
                if choice < 0.003:
                    self.fork()
                elif choice < 0.1:
                    self.failures_due += 1
                else:
                    signal.pthread_kill(self.random.choice(self.threads), signal.SIGUSR1)
                time.sleep(self.random.random() / 1000)
        finally:
            self.may_end = True
            self.rank.gather(None)
            if self.ending == "close in a thread":
                self.close()
            elif self.ending:
                signal.pthread_kill(self.threads[0], signal.SIGUSR2)

    def fail_if_due(self, _):
        if self.failures_due > self.failed_allocations:
            self.failed_allocations += 1
            raise torch.OutOfMemoryError

    def fork(self):
        if (child := os.fork()) == 0:
            try:
                self.group.barrier()
            except expertd.Error as error:
                self.group.close()
                os._exit("forked" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def handle_harmlessly(self, *_):
        with contextlib.suppress(expertd.Error):
            self.handled += self.group.waiting() + 1

    def handle_the_end(self, *_):
        if self.ending == "Ctrl-C":
            raise KeyboardInterrupt
        self.close()

    def close(self):
        """It raises a failure that no call has taken, such as that a peer has left."""
        with contextlib.suppress(expertd.OperationError):
            self.group.close()


def again(call, *arguments, **options):
    while True:
        with contextlib.suppress(torch.OutOfMemoryError):
            return call(*arguments, **options)


def resources():
    gc.collect()
    return (
        len(os.listdir("/proc/self/fd")),
        Path("/proc/self/maps").read_text().count("expertd-window"),
        sum(type(each) is torch.Tensor for each in gc.get_objects()),
    )


@pytest.mark.only("cpu")
def test_ten_thousand_disturbances(rank):
    roster, totals = expertd.Roster.over(rank.world), torch.zeros(3)
    # This keeps gRPC running, whose own descriptors would otherwise come and go.
    with expertd.Group(roster, device="cpu", slot_bytes=1 << 16):
        before = resources()
        try:
            for number in range(ROUNDS):
                each = Round(rank, roster, number)
                each.run()
                totals += torch.tensor([each.results, each.failed_allocations, each.handled])
        finally:
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(number, signal.SIG_IGN)
        del each
        assert totals.all()
        assert eventually(lambda: all(map(int.__le__, resources(), before))), (before, resources())
