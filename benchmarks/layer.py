"""Measures one MoE layer through the `deep_ep` module that is importable: expertd's or DeepEP's.

  decode      Buffer's FP8 low-latency dispatch and its BF16 combine, as a pair, in a CUDA graph:
                hooked        with receive hooks, as vLLM and SGLang call them
                hooked_apart  what that pair adds to a tiny kernel between each call and its hook
                hooked_cold   what it adds to kernels that flush L2 around each call
                hooked_late   what it adds when rank 0 comes half a millisecond late to each call
                hooked_eager  that pair with no graph, where the host sets the pace
                fused         without hooks; fused_dispatch is the dispatch alone
  elastic     ElasticBuffer's FP8 dispatch and its combine, plain and expanded, in a CUDA graph
  prefill     Buffer's FP8 dispatch with its layout call, and its combine, eager; host time of each
  calls       Buffer's layout call alone, and with its FP8 dispatch, as vLLM and SGLang make them
  memory      MiB of GPU memory a rank that decode takes, with the engine of a private daemon
  layer       BF16 decode with the experts' matrix products, in a CUDA graph
  window      prefill through the `expertd` module, with the rows in the window
  expanded    ElasticBuffer's expanded dispatch beside a copy of what it writes, and its combine
  all-to-all  BF16 decode by PyTorch's all-to-all over NCCL, in a CUDA graph

Times are microseconds a call. On the device they are the slowest rank's median and p99. Each
measurement gives a line of JSON. Ranks are dealt round the visible GPUs, and those that share one
need MPS. $EXPERTD_PLACEMENT chooses expertd's placement.
"""

import argparse
import sys
from pathlib import Path

from batch import read_log
from case import DECODE, PREFILL, Case
from launch import launch

LARGE_BATCHES = ("prefill", "window", "expanded")
MEASUREMENTS = ("decode", "elastic", "calls", "memory", "layer", "all-to-all", *LARGE_BATCHES)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    large = ", ".join(LARGE_BATCHES)
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--output", type=Path, metavar="FILE", help="also gets the lines of JSON")
    parser.add_argument("--ranks", type=int, default=DECODE.ranks)
    parser.add_argument("--sms", type=int, help=f"for each rank: 32, or 24 for {large}")
    parser.add_argument("--tokens", type=int, nargs="+", help=f"1 16 128, or 4096 for {large}")
    parser.add_argument("--hidden", type=int, default=DECODE.hidden)
    parser.add_argument("--intermediate", type=int, default=2048, help="an expert's inner size")
    parser.add_argument("--experts", type=int, help="256, or as many as the routing log names")
    parser.add_argument("--topk", type=int, default=DECODE.topk, help="a routing log overrides it")
    parser.add_argument("--enable-shrink", action="store_true", help="decode masks lost ranks")
    parser.add_argument(
        "--zero-copy", action="store_true", help="decode combines from the Buffer's own rows"
    )
    routing = parser.add_mutually_exclusive_group()
    routing.add_argument("--routing", metavar="FILE", help='lines of JSON with "topk_ids"')
    routing.add_argument("--same-experts", action="store_true", help="all choose the first top-k")
    args = parser.parse_args()

    named = 0
    if args.routing:
        try:
            log = read_log(args.routing)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {args.routing}: {error}")
        args.topk, named = log.shape[1], max(map(max, log.tolist())) + 1
    args.experts = args.experts or named or DECODE.experts
    if args.experts < max(named, args.topk) or args.experts % args.ranks:
        parser.error(
            f"--experts must be a multiple of --ranks, and {max(named, args.topk)} or more"
        )
    if args.zero_copy and "layer" in args.measurements:
        parser.error("--zero-copy does not apply to `layer`")
    return args


def main() -> None:
    options = vars(parse_arguments())
    names, output, sms, tokens = map(options.pop, ("measurements", "output", "sms", "tokens"))
    cases = []
    for name in names:
        usual = PREFILL if name in LARGE_BATCHES else DECODE
        sizes = tuple(tokens or usual.tokens)
        cases.append(Case(name, sms=sms or usual.sms, tokens=sizes, **options))
    sys.exit(0 if launch(cases, output) else 1)


if __name__ == "__main__":
    main()
