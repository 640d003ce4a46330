"""Checks the importable `deep_ep` module against the reference, and against other runs' traces.

usage: PYTHONPATH=tests/python python -m sequences [OPTION...]
"""

import argparse
import math
import sys
import time
from pathlib import Path

from mps import uses_mps
from sequences import traces
from sequences.launch import Launch
from sequences.record import differences
from sequences.traces import KINDS, Sequence

SHOWN = 40
DEFAULT_COUNT = 500


def parse_arguments():
    parser = argparse.ArgumentParser(prog="sequences", description=__doc__.splitlines()[0])
    add, files = parser.add_argument, {"type": Path, "nargs": "+", "default": [], "metavar": "FILE"}
    add("--first", type=int, default=0, help="the first seed")
    add("--count", type=int, help=f"{DEFAULT_COUNT}, or with --against all that the traces hold")
    add("--kinds", nargs="+", choices=KINDS, help="the kinds of batch that a seed draws from")
    add("--ranks", type=int, default=4)
    add("--device", choices=["cpu", "cuda"], default="cuda")
    add("--save", type=Path, metavar="FILE", help="write each trace as its sequence ends")
    add("--against", **files, help="run the sequences of these traces, and compare")
    add("--skip", **files, help="leave out the sequences of these traces")
    add("--seconds", type=float, default=math.inf, help="start no sequence after this time")
    add("--patience", type=float, default=30, help="the seconds after which a call has failed")
    add("--restarts", type=int, default=0, help="how often to go on after a call has failed")
    return parser.parse_args()


def choose(args, others):
    kinds = tuple(kind for kind in KINDS if kind in (args.kinds or KINDS))
    if args.against:
        end = args.first + (args.count or math.inf)
        chosen = [each for each in others if args.first <= each.seed < end]
        chosen = [each for each in chosen if not args.kinds or each.kinds == kinds]
    else:
        seeds = range(args.first, args.first + (args.count or DEFAULT_COUNT))
        chosen = [Sequence(seed, kinds) for seed in seeds]
    return sorted(set(chosen) - set(traces.load(args.skip)))


def run(chosen, args):
    """Yields each sequence that ends, with every rank's trace and failures.

    Each variant of the buffers gets new processes, and its share of the time.
    """
    end, restarts = time.monotonic() + args.seconds, 0 if uses_mps() else args.restarts
    while chosen and (now := time.monotonic()) < end:
        batch = [each for each in chosen if each.variant == chosen[0].variant]
        deadline = now + (end - now) * len(batch) / len(chosen)
        launch = Launch(batch, args.ranks, args.device, deadline, args.patience)
        yield from launch.results()
        if launch.failure:
            print(launch.failure, flush=True)
            restarts -= 1
            if restarts < 0:
                return
        if launch.failure and launch.began:
            batch = batch[: launch.ended + 1]
        chosen = [each for each in chosen if each not in batch]


def report(count, findings, subject):
    for _, rank, text in sorted(findings, key=lambda finding: finding[:2])[:SHOWN]:
        print(f"rank {rank}: {text}")
    good = count - len({sequence for sequence, _, _ in findings})
    print(f"{good} of {count} sequences agree with {subject}")
    return good


def main():
    args = parse_arguments()
    others = traces.load(args.against)
    chosen, ended, wrong, different = choose(args, others), 0, [], []
    if args.save:
        args.save.write_bytes(b"")
    for sequence, by_rank, failures in run(chosen, args):
        ended += 1
        wrong += [(sequence, rank, text) for rank, own in enumerate(failures) for text in own]
        if args.save:
            traces.append(args.save, sequence, by_rank)
        if args.against:
            for rank, pair in enumerate(zip(by_rank, others[sequence], strict=True)):
                different += [(sequence, rank, name) for name in differences(*pair)]
    if ended < len(chosen):
        print(f"only {ended} of {len(chosen)} sequences ran to their end")
    good = report(ended, wrong, "the reference")
    if args.against:
        good = min(good, report(ended, different, "the traces"))
    return int(good < len(chosen) or not chosen)


if __name__ == "__main__":
    sys.exit(main())
