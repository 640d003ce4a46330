"""Reads a `vllm serve` command line, and adds what expertd and fault tolerance need."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from expertd.serving import Refusal, note
from expertd.serving.vllm_api import STATUS_PATH

MASKING_BACKENDS = ("deepep_low_latency", "nixl_ep")
# What the configurations of Qwen, ERNIE, DeepSeek and Mixtral call it.
EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
# With these the ranks are laid out in another way, or by a file that is not read here.
OTHER_LAYOUTS = (
    ("--config",),
    ("--uds",),
    ("--headless",),
    ("--nnodes", "-n"),
    ("--enable-elastic-ep",),
    ("--data-parallel-rank", "-dpn"),
    ("--data-parallel-start-rank", "-dpr"),
    ("--data-parallel-size-local", "-dpl"),
    ("--data-parallel-backend", "-dpb"),
    ("--data-parallel-hybrid-lb", "-dph"),
    ("--data-parallel-multi-port-external-lb", "-dpm"),
)
# vLLM also takes their fields one by one, as in --eplb-config.window_size=100.
JSON_FLAGS = ("--eplb-config", "--fault-tolerance-config")


def _spelled_out(word: str) -> list[str]:
    """vLLM takes underscores for dashes, and a value after a blank or an equals sign."""
    if not word.startswith("-"):
        return [word]
    flag, equals, value = word.partition("=")
    name, dot, field = flag.partition(".")
    return [name.replace("_", "-") + dot + field] + ([value] if equals else [])


class VllmCommand:
    @staticmethod
    def recognise(words: Sequence[str]) -> VllmCommand | None:
        """The program is `vllm`, or a Python that runs vLLM's module for the command line."""
        for index, word in enumerate(words[:-1]):
            program = Path(word).name == "vllm" or word == "vllm.entrypoints.cli.main"
            if program and words[index + 1] == "serve":
                return VllmCommand(words, index + 2)
        return None

    def __init__(self, words: Sequence[str], first_argument: int) -> None:
        self._words = list(words)
        self._first = first_argument
        self._arguments = [part for word in words[first_argument:] for part in _spelled_out(word)]

    def _has(self, *flags: str) -> bool:
        return any(word in flags for word in self._arguments)

    def _value(self, *flags: str) -> str | None:
        """As for vLLM, the last one counts."""
        pairs = zip(self._arguments, self._arguments[1:], strict=False)
        return next(reversed([value for flag, value in pairs if flag in flags]), None)

    def _number(self, default: int, *flags: str) -> int:
        text = self._value(*flags) or str(default)
        if not text.isdecimal() or int(text) < 1:
            raise Refusal(f"{flags[0]} is {text!r}; it must be a positive number")
        return int(text)

    @property
    def host(self) -> str:
        return self._value("--host") or "0.0.0.0"

    @property
    def port(self) -> int:
        return self._number(8000, "--port")

    @property
    def api_key(self) -> str | None:
        return self._value("--api-key") or os.environ.get("VLLM_API_KEY")

    @property
    def ranks(self) -> int:
        return self._number(1, "--data-parallel-size", "-dp")

    @property
    def workers(self) -> int:
        """The ranks of expertd's group that belong to each of vLLM's."""
        return self._number(1, "--tensor-parallel-size", "-tp")

    @property
    def tolerates_faults(self) -> bool:
        flags = ("--enable-fault-tolerance", "--fault-tolerance-config")
        return any(word.startswith(flags) for word in self._arguments)

    def rank_urls(self) -> list[str]:
        scheme = "https" if self._has("--ssl-certfile") else "http"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        host = f"[{host}]" if ":" in host else host
        return [f"{scheme}://{host}:{self.port + 1 + rank}" for rank in range(self.ranks)]

    def with_backend(self) -> list[str]:
        """vLLM's default backend would leave expertd unused, with no word of it."""
        chosen = self._has("--all2all-backend", "--config")
        if chosen or not self._has("--enable-expert-parallel", "-ep"):
            return self._words
        note(f"adding --all2all-backend={MASKING_BACKENDS[0]}")
        return [*self._words, f"--all2all-backend={MASKING_BACKENDS[0]}"]

    def for_each_rank(self, losses: int, timeout: float) -> list[list[str]]:
        """One server for each rank, as fault tolerance requires, with room to lose `losses`."""
        self._check(losses)
        words, configs = self._without_replaced_flags()
        balancing, tolerance = (configs[flag] for flag in JSON_FLAGS)
        if not self._has("--enable-eplb"):
            balancing.setdefault("rebalance", False)
        if "num_redundant_experts" not in balancing:
            balancing["num_redundant_experts"] = self._redundant_experts(losses)
        tolerance.setdefault("request_failure_policy", "recompute")
        # An engine must outwait the driver, which may give a late rank two more timeouts.
        tolerance.setdefault("engine_recovery_timeout_sec", math.ceil(3 * timeout) + 120)
        defaults = {
            "--all2all-backend": MASKING_BACKENDS[0],
            "--cpu-distributed-timeout-seconds": math.ceil(timeout),
            "--disable-access-log-for-endpoints": STATUS_PATH,
        }
        words += [f"{flag}={value}" for flag, value in defaults.items() if not self._has(flag)]
        switches = ("--enable-expert-parallel", "--enable-eplb", "--enable-fault-tolerance")
        words += [flag for flag in switches if not self._has(flag)]
        words += [f"{flag}={json.dumps(config)}" for flag, config in configs.items()]
        return [
            [*words, f"--data-parallel-rank={rank}", f"--port={self.port + 1 + rank}", devices]
            for rank, devices in enumerate(self._device_flags())
        ]

    def _check(self, losses: int) -> None:
        for flags in OTHER_LAYOUTS:
            if self._has(*flags):
                raise Refusal(
                    f"--survive starts all ranks on this host, and cannot do so with {flags[0]}; "
                    "leave it out, or start the servers yourself and use `expertctl recover`"
                )
        if self._number(1, "--prefill-context-parallel-size", "-pcp") > 1:
            raise Refusal("vLLM has no fault tolerance with --prefill-context-parallel-size")
        if losses >= self.ranks:
            raise Refusal(f"--survive {losses} needs a --data-parallel-size above {losses}")
        backend = self._value("--all2all-backend")
        if backend and backend not in MASKING_BACKENDS:
            choices = " or ".join(MASKING_BACKENDS)
            raise Refusal(f"--survive needs the backend {choices}, and not {backend}")
        if self.port + self.ranks > 65535:
            raise Refusal(f"the ranks need the {self.ranks} ports that follow --port {self.port}")

    def _without_replaced_flags(self) -> tuple[list[str], dict[str, dict[str, Any]]]:
        """Also returns the user's values of JSON_FLAGS, to which ours are added."""
        kept = self._words[: self._first]
        configs: dict[str, dict[str, Any]] = {flag: {} for flag in JSON_FLAGS}
        words = iter(self._words[self._first :])
        for word in words:
            flag, *attached = _spelled_out(word)
            name, _, field = flag.partition(".")
            if name not in (*JSON_FLAGS, "--port", "--device-ids"):
                kept.append(word)
                continue
            text = attached[0] if attached else next(words, "")
            if name not in configs:
                continue
            try:
                value = json.loads(text)
            except ValueError:
                value = text
            if not field and not isinstance(value, dict):
                raise Refusal(f"{name} is {text!r}; it must be a JSON object")
            configs[name].update({field: value} if field else value)
        return kept, configs

    def _device_flags(self) -> list[str]:
        each = self.workers * self._number(1, "--pipeline-parallel-size", "-pp")
        given = self._value("--device-ids")
        devices = given.split(",") if given else [str(n) for n in range(self.ranks * each)]
        if len(devices) < self.ranks * each:
            raise Refusal(f"--device-ids names {len(devices)} of {self.ranks * each} devices")
        shares = (devices[rank * each : (rank + 1) * each] for rank in range(self.ranks))
        return [f"--device-ids={','.join(share)}" for share in shares]

    def _redundant_experts(self, losses: int) -> int:
        """The fewest with which the survivors have a slot for every expert."""
        experts = self._experts()
        slots = math.ceil(experts / ((self.ranks - losses) * self.workers))
        return slots * self.ranks * self.workers - experts

    def _experts(self) -> int:
        first = next(iter(self._arguments), "-")
        positional = None if first.startswith("-") else first
        model = self._value("--hf-config-path") or positional or self._value("--model")
        remedy = "so give --eplb-config.num_redundant_experts"
        if model is None:
            raise Refusal(f"the model's name does not follow `serve`, {remedy}")
        try:
            path = Path(model, "config.json")
            if not path.parent.is_dir():
                # vLLM depends on it, and expertd does not.
                from huggingface_hub import hf_hub_download

                path = Path(hf_hub_download(model, path.name, revision=self._value("--revision")))
            config = json.loads(path.read_text())
        except (ImportError, OSError, ValueError) as error:
            raise Refusal(f"cannot read the configuration of {model} ({error}), {remedy}") from None
        for part in (config.get("text_config") or {}, config):
            for key in EXPERT_COUNTS:
                if isinstance(count := part.get(key), int) and count > 0:
                    return count
        raise Refusal(f"the configuration of {model} gives no number of experts, {remedy}")
