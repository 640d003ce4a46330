"""Measures one MoE layer through the `deep_ep` module that is importable: expertd's or DeepEP's.

  memory      MiB of GPU memory a rank that decode takes, with the engine of a private daemon
  decode      FP8 dispatch, and dispatch with BF16 combine, in a CUDA graph; eager host time
  layer       BF16 dispatch, the experts' matrix products and combine, in a CUDA graph
  prefill     FP8 dispatch with its layout call, and BF16 combine; host time of each
  window      the same through the `expertd` module, with the rows in the window
  expanded    ElasticBuffer's expanded dispatch beside a copy of what it writes, and its combine
  all-to-all  BF16 decode by PyTorch's all-to-all over NCCL, in a CUDA graph

Times are microseconds a call. On the device they are the slowest rank's median and p99. Each result
is a line of JSON. Ranks are dealt round the visible GPUs, and those that share one need MPS.
$EXPERTD_PLACEMENT chooses expertd's placement, and $EXPERTD_IN_WINDOW where its decode results lie.
"""

import argparse
import json
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import deep_ep
from all_to_all import all_to_all
from batch import read_log
from decode import Decode
from expanded import expanded
from prefill import prefill
from timing import Results, line_up

ON_ONE_BUFFER = ("memory", "decode", "layer")
MEASUREMENTS = (*ON_ONE_BUFFER, "prefill", "window", "expanded", "all-to-all")


def window(args: argparse.Namespace) -> Results:
    # Not at the top: the other measurements also run where only DeepEP is installed.
    from window import window

    return window(args)


def measure(args: argparse.Namespace) -> Results:
    if names := [name for name in ON_ONE_BUFFER if name in args.measurements]:
        decode = Decode(args)
        for name in names:
            for result in getattr(decode, name)():
                yield {"measurement": name, "sms": args.decode_sms, **result}
        line_up()
        decode.buffer.destroy()
    for name, run in (
        ("prefill", prefill),
        ("window", window),
        ("expanded", expanded),
        ("all-to-all", all_to_all),
    ):
        if name in args.measurements:
            for result in run(args):
                yield {"measurement": name, **result}


def worker(rank: int, args: argparse.Namespace, store: str) -> None:
    dist.init_process_group("gloo", store, timedelta(minutes=2), args.ranks, rank)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.manual_seed(rank)
    if rank == 0:
        setting = {
            "gpu": torch.cuda.get_device_name(),
            "module": deep_ep.__file__,
            "placement": os.environ.get("EXPERTD_PLACEMENT", "auto"),
            "in_window": os.environ.get("EXPERTD_IN_WINDOW", "none"),
        }
        options = {name: value for name, value in vars(args).items() if name != "log"}
        print(json.dumps(setting | options), flush=True)
    try:
        for result in measure(args):
            if rank == 0:
                print(json.dumps(result), flush=True)
    finally:
        torch.cuda.synchronize()
    dist.destroy_process_group()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--intermediate", type=int, default=2048, help="an expert's inner size")
    parser.add_argument("--experts", type=int, help="256, or as many as the routing log names")
    parser.add_argument("--topk", type=int, default=8, help="a routing log overrides it")
    parser.add_argument("--decode-tokens", type=int, nargs="+", default=[1, 16, 128])
    parser.add_argument("--decode-sms", type=int, default=32)
    parser.add_argument("--enable-shrink", action="store_true", help="decode masks lost ranks")
    parser.add_argument(
        "--zero-copy", action="store_true", help="decode combines from the Buffer's own rows"
    )
    parser.add_argument("--prefill-tokens", type=int, nargs="+", default=[4096])
    parser.add_argument("--prefill-sms", type=int, default=24)
    routing = parser.add_mutually_exclusive_group()
    routing.add_argument("--routing", metavar="FILE", help='lines of JSON with "topk_ids"')
    routing.add_argument("--same-experts", action="store_true", help="all choose the first top-k")
    args = parser.parse_args()

    args.log, named = None, 0
    if args.routing:
        try:
            args.log = read_log(args.routing)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {args.routing}: {error}")
        args.topk, named = args.log.shape[1], int(args.log.max()) + 1
    args.experts = args.experts or named or 256
    if args.experts < max(named, args.topk) or args.experts % args.ranks:
        parser.error(
            f"--experts must be a multiple of --ranks, and {max(named, args.topk)} or more"
        )
    if args.zero_copy and "layer" in args.measurements:
        parser.error("--zero-copy does not apply to `layer`")
    if not torch.cuda.is_available():
        parser.error("there is no GPU; `expertctl bench` measures the CPU backend")
    return args


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        arguments = args, f"file://{folder}/store"
        ranks = spawn(worker, arguments, args.ranks, join=False)  # type: ignore[no-untyped-call]
        # ranks.join() kills the rest when one fails, and under MPS that can fault the whole GPU.
        for process in ranks.processes:
            process.join()
        ranks.join()


if __name__ == "__main__":
    main()
