"""Runs cases on one rank."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import deep_ep
from all_to_all import all_to_all
from case import Case, Results
from decode import decode, layer, memory
from elastic import elastic
from expanded import expanded
from prefill import calls, prefill


def window(case: Case) -> Results:
    # Not at the top: the other measurements also run where only DeepEP is installed.
    from window import window

    return window(case)


FUNCTIONS: dict[str, Callable[[Case], Results]] = {
    "decode": decode,
    "elastic": elastic,
    "prefill": prefill,
    "calls": calls,
    "memory": memory,
    "layer": layer,
    "window": window,
    "expanded": expanded,
    "all-to-all": all_to_all,
}


def describe_setting() -> dict[str, str]:
    setting = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    if not hasattr(deep_ep.Buffer, "check"):
        return {"module": "DeepEP", "version": getattr(deep_ep, "__version__", "1"), **setting}
    return {
        "module": "expertd",
        "placement": os.environ.get("EXPERTD_PLACEMENT", "auto"),
        **setting,
    }


def run_cases(rank: int, cases: Sequence[Case], store: str, output: Path) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU; `expertctl bench` measures the CPU backend")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(minutes=5), cases[0].ranks, rank)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    usual_placement = os.environ.get("EXPERTD_PLACEMENT", "auto")
    try:
        for case in cases:
            if case.placement and describe_setting()["module"] != "expertd":
                continue
            os.environ["EXPERTD_PLACEMENT"] = case.placement or usual_placement
            torch.manual_seed(rank)
            results = list(FUNCTIONS[case.measurement](case))
            if rank == 0:
                described = {**describe_setting(), "case": dataclasses.asdict(case)}
                line = json.dumps({**described, "results": results})
                print(line, flush=True)
                with output.open("a") as file:
                    print(line, file=file)
    finally:
        torch.cuda.synchronize()  # A client of MPS must not end while a kernel of its own runs.
    dist.destroy_process_group()
