"""Times a real `vllm serve` with decode graphs on two ranks, on whichever deep_ep is importable.

It prints a line of JSON for each load, with the milliseconds for each output token, and checks the
tokens against Hugging Face's model. Arguments that it does not know go to vLLM.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import random_moe
import vllm_client

RANKS = 2
VOCABULARY = 4096
PROMPT_TOKENS = 4
# These are left out of a request's time, since other requests' prompts may share their steps.
FIRST_TOKENS = 16
# How far a token's logit may lie below the best, in standard deviations of the logits. The same
# model's best tokens in FP32 lie up to 0.55 below, and a token drawn at random about 3.6.
TOLERANCE = 1.5
FLAGS = [
    f"--host={vllm_client.HOST}",
    f"--data-parallel-size={RANKS}",
    "--enable-expert-parallel",
    "--all2all-backend=deepep_low_latency",
    f"--max-model-len={random_moe.MAX_TOKENS}",
    "--max-num-seqs=32",
    "--max-num-batched-tokens=128",
    "--no-enable-prefix-caching",
    "--disable-uvicorn-access-log",
]
GPU_FLAGS = [
    "--attention-backend=TRITON_ATTN",
    "--moe-backend=triton",
    "--kv-cache-memory-bytes=1000000000",
    "--gpu-memory-utilization=0.05",
    '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", '
    '"cudagraph_capture_sizes": [1, 8, 32]}',
]


def reference(folder: Path, layers: int, experts: int, device: str) -> Any:
    """Makes the model, unless the folder has it."""
    if folder.exists():
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder, dtype=torch.bfloat16, use_kernels=False).to(device)
    model = random_moe.new(
        device,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
        num_experts=experts,
        num_experts_per_tok=8,
        moe_intermediate_size=256,
    )
    with torch.no_grad():
        for layer in model.model.layers:
            # The experts then decide the tokens, and not attention. And the eighth expert weighs
            # too little for it to matter if rounding has chosen the ninth.
            layer.self_attn.o_proj.weight /= 8
            layer.mlp.gate.weight *= 2
        model.model.embed_tokens.weight *= 16
    random_moe.save(model, folder)
    return model


@contextlib.contextmanager
def serving(folder: Path, flags: Sequence[str], seconds: float) -> Iterator[Sequence[int]]:
    """Yields each rank's port."""
    *ports, rpc_port = vllm_client.free_ports(RANKS + 1)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    command.append(f"--data-parallel-rpc-port={rpc_port}")
    servers = [
        subprocess.Popen(
            [*command, f"--data-parallel-rank={rank}", f"--port={port}"],
            env=os.environ | vllm_client.OFFLINE,
            stdout=sys.stderr,
        )
        for rank, port in enumerate(ports)
    ]
    idle = False
    try:
        deadline = time.monotonic() + seconds
        while not all(map(vllm_client.is_ready, ports)):
            if time.monotonic() > deadline or any(s.poll() is not None for s in servers):
                raise RuntimeError("the servers have not started")
            time.sleep(0.2)
        yield ports
        # The ranks run some empty steps after their last request.
        time.sleep(2)
        idle = True
    finally:
        # vLLM kills its workers as it ends, and under MPS one with a kernel running faults the GPU.
        mps = "CUDA_MPS_PIPE_DIRECTORY" in os.environ or Path("/tmp/nvidia-mps/control").exists()
        if idle or not mps:
            for server in servers:
                server.terminate()
            for server in servers:
                server.wait()
        else:
            pids = [server.pid for server in servers]
            print(f"left running: {pids}; end them by MPS's terminate_client", file=sys.stderr)


def generate(ports: Sequence[int], requests: int, tokens: int) -> tuple[torch.Tensor, float]:
    """Makes so many requests at once. Returns their texts, and the seconds for each token."""
    dice = torch.Generator().manual_seed(requests)
    prompts = torch.randint(VOCABULARY, (requests, PROMPT_TOKENS), generator=dice).tolist()

    def ask(index: int) -> tuple[list[int], float]:
        stream = vllm_client.greedy(ports[index % RANKS], prompts[index], tokens)
        answer, times = zip(*((token, time.perf_counter()) for token in stream), strict=True)
        seconds = (times[-1] - times[FIRST_TOKENS - 1]) / (tokens - FIRST_TOKENS)
        return prompts[index] + list(answer), seconds

    with ThreadPoolExecutor(requests) as pool:
        texts, seconds = zip(*pool.map(ask, range(requests)), strict=True)
    return torch.tensor(texts), statistics.median(seconds)


@torch.no_grad()
def shortfalls(model: Any, texts: torch.Tensor) -> torch.Tensor:
    """How far below the model's best each token lies, given those before it.

    Two sound programs in BF16 part ways at the first near tie, so whole texts cannot be compared.
    """
    texts = texts.to(model.device)
    logits = model(texts[:, :-1]).logits[:, PROMPT_TOKENS - 1 :].float()
    chosen = logits.gather(2, texts[:, PROMPT_TOKENS:, None]).squeeze(2)
    gaps: torch.Tensor = (logits.amax(dim=2) - chosen) / logits.std(dim=2)
    return gaps.cpu()


def judge(model: Any, texts: torch.Tensor) -> dict[str, Any]:
    gaps = shortfalls(model, texts)
    # This shows that the check would notice if the rows of one rank were lost.
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.detach().chunk(RANKS)[-1].zero_()
    control = shortfalls(model, texts)
    return {
        "right": bool(gaps.max() <= TOLERANCE < control.max()),
        "tokens": gaps.numel(),
        "best": round(float((gaps == 0).float().mean()), 4),
        "worst_shortfall": round(float(gaps.max()), 3),
        "best_without_a_rank": round(float((control == 0).float().mean()), 4),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path, help="a folder for the model, which later runs reuse")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16, 64], help="at once")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=128, help="of each answer")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--start-within", type=float, default=600, metavar="SECONDS")
    options, flags = parser.parse_known_args()
    if not FIRST_TOKENS < options.tokens <= random_moe.MAX_TOKENS - PROMPT_TOKENS:
        parser.error(f"--tokens must be above {FIRST_TOKENS}, and fit {random_moe.MAX_TOKENS}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flags = FLAGS + (GPU_FLAGS if device == "cuda" else []) + flags
    load = (options.model, options.layers, options.experts, device)
    model = None if options.model.exists() else reference(*load)

    # Only expertd's module has it. The servers are new programs, so the import does not reach them.
    module = "expertd" if hasattr(importlib.import_module("deep_ep").Buffer, "check") else "DeepEP"
    samples = []
    with serving(options.model, flags, options.start_within) as ports:
        for requests in options.requests:
            # The first round warms up.
            generate(ports, requests, FIRST_TOKENS + 1)
            rounds = [generate(ports, requests, options.tokens) for _ in range(options.rounds)]
            samples.append(rounds[-1][0][:8])
            times = sorted(round(1000 * seconds, 3) for _, seconds in rounds)
            line = {"requests": requests, "ms": statistics.median(times), "rounds": times}
            print(json.dumps({"module": module} | line), flush=True)
    verdict = judge(model or reference(*load), torch.cat(samples))
    print(json.dumps({"module": module} | verdict))
    return 0 if verdict["right"] else 1


if __name__ == "__main__":
    sys.exit(main())
