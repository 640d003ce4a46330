"""Checks the importable `deep_ep` module against the reference, and against another run's traces.

usage: PYTHONPATH=tests/python python -m sequences [OPTION...]
"""

import argparse
import datetime
import multiprocessing
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from sequences.record import differences

KINDS = ("prefill", "decode", "elastic")
SHOWN = 12


def run_rank(rank, args, folder):
    # Not at the top: a process that has imported DeepEP cannot fork one that uses CUDA.
    from sequences.runner import run_sequences

    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=1)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, args.ranks, rank)
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    seeds, traces, failures = range(args.first, args.first + args.count), {}, []
    try:
        for seed, traces[seed], failed in run_sequences(seeds, device, args.kinds):
            failures += [(seed, failure) for failure in failed]
    except Exception:
        print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
    finally:
        (folder / str(rank)).write_bytes(pickle.dumps((traces, failures)))
        if device.type == "cuda":
            torch.cuda.synchronize()  # A client of MPS must not end while a kernel of its own runs.


def run_ranks(args):
    """Returns each rank's traces and failures. No rank is killed, which is unsafe under MPS."""
    with tempfile.TemporaryDirectory() as name:
        start, folder = multiprocessing.get_context("fork").Process, Path(name)
        ranks = [start(target=run_rank, args=(rank, args, folder)) for rank in range(args.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        files = [folder / str(rank) for rank in range(args.ranks)]
        return [pickle.loads(file.read_bytes()) if file.exists() else ({}, []) for file in files]


def report(seeds, findings, subject):
    for _, rank, text in sorted(findings, key=lambda finding: finding[:2])[:SHOWN]:
        print(f"rank {rank}: {text}")
    good = len(seeds - {seed for seed, _, _ in findings})
    print(f"{good} of {len(seeds)} sequences agree with {subject}")
    return good


def compare(traces, others, seeds):
    return [
        (seed, rank, name)
        for rank, (ours, theirs) in enumerate(zip(traces, others, strict=True))
        for seed in seeds
        for name in differences(ours[seed], theirs.get(seed, []))
    ]


def main():
    parser = argparse.ArgumentParser(prog="sequences", description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the traces")
    parser.add_argument("--against", type=Path, metavar="FILE", help="traces that --save wrote")
    args = parser.parse_args()

    traces, failures = zip(*run_ranks(args), strict=True)
    seeds = set.intersection(*map(set, traces))
    if len(seeds) < args.count:
        print(f"only {len(seeds)} of {args.count} sequences ran to their end")
    findings = [(seed, rank, text) for rank, own in enumerate(failures) for seed, text in own]
    good = report(seeds, findings, "the reference")
    if args.save:
        args.save.write_bytes(pickle.dumps(traces))
    if args.against:
        findings = compare(traces, pickle.loads(args.against.read_bytes()), seeds)
        good = min(good, report(seeds, findings, args.against))
    return int(good < args.count)


if __name__ == "__main__":
    sys.exit(main())
