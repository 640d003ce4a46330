"""A worker for a Crew that runs SGLang's own dispatchers, from its installed package.

The files in REAL are loaded as they are. The rest of the server is stood in for, so no worker
needs SGLang's dependencies.
"""

import datetime
import importlib
import logging
import os
import types
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from crew import store_at
from ranks import RANKS, WAIT_SECONDS
from reference import EXPERTS, HIDDEN, MAX_TOKENS, TOPK, Batch, assert_close, cast_to_fp8
from stand_ins import CudaMeansCpu, PartialPackage

DISPATCHERS = "sglang.srt.layers.moe.token_dispatcher"
REAL = {
    "sglang.srt.batch_overlap.single_batch_overlap",
    "sglang.srt.environ",
    "sglang.srt.layers.moe.utils",
    *(f"{DISPATCHERS}.{name}" for name in ("base", "deepep", "nixl")),
}


def no(*_):
    return False


def dequantise(rows, scales):
    if scales is None:
        return rows
    return (rows.float().unflatten(-1, (-1, 128)) * scales[..., None]).flatten(-2).bfloat16()


class Server:
    """`world` is the range of ranks that were launched together, and `port` has their store."""

    def __init__(self, rank, device, port, world, fp8=False, reuse_graphs=False):
        self.rank = SimpleNamespace(index=rank, device=torch.device(device))
        self.store, self.fp8, self.prefills = store_at(port), fp8, False
        self.size = world.stop
        self.active = torch.ones(RANKS, dtype=torch.int32, device=device)
        own = dist.PrefixStore(f"world {world}", self.store)
        timeout = datetime.timedelta(seconds=WAIT_SECONDS)
        place = {"rank": rank - world.start, "world_size": len(world)}
        dist.init_process_group("gloo", store=own, timeout=timeout, **place)
        if self.rank.device.type == "cpu":
            CudaMeansCpu().__enter__()
            gpu = SimpleNamespace(multi_processor_count=20)
            mock.patch("torch.cuda.get_device_properties", return_value=gpu).start()
        os.environ["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MAX_TOKENS)
        os.environ["SGLANG_NIXL_EP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = str(MAX_TOKENS)
        os.environ["SGLANG_NIXL_EP_BF16_DISPATCH"] = str(not fp8)
        logging.Logger.info_once = logging.Logger.info
        PartialPackage("sglang", REAL, self._rest_of_sglang(world.start, reuse_graphs))

        self.utils = utils = importlib.import_module("sglang.srt.layers.moe.utils")
        wire = utils.DispatcherOutputDtype.FP8 if fp8 else utils.DispatcherOutputDtype.BF16
        utils.get_deepep_output_dtype = lambda _: wire
        utils.get_deepep_config = utils.is_tbo_enabled = no
        self.deepep = importlib.import_module(f"{DISPATCHERS}.deepep")
        self.nixl = importlib.import_module(f"{DISPATCHERS}.nixl")
        self.dispatcher = None

    def _rest_of_sglang(self, offset, reuse_graphs):
        resources, store = SimpleNamespace(buffers={}), self.store
        elastic = SimpleNamespace(active_ranks=self.active, active_ranks_cpu=self.active)
        moe = SimpleNamespace(elastic_ep_reuse_cuda_graph=reuse_graphs)
        struct = type("Struct", (), {"__init_subclass__": lambda *_, **__: None})
        platforms = ["blackwell", "flashinfer_available", "hip", "npu", "sail"]
        return {
            "msgspec": {"Struct": struct},
            "sglang.kernels.ops.quantization.fp8_kernel": {
                "sglang_per_token_group_quant_fp8": lambda x, *_, **__: cast_to_fp8(x)
            },
            "sglang.srt.distributed.utils": {"get_global_tcp_store": lambda: store},
            "sglang.srt.elastic_ep.elastic_ep": {
                "ElasticEPStateManager": SimpleNamespace(
                    instance=lambda: elastic,
                    is_scale_pending=no,
                    get_data_plane_ep_size=lambda: self.size,
                    get_ep_join_rank_offset=lambda: offset,
                ),
                "beat_heartbeat": lambda: store.add(f"beat {self.rank.index}", 1),
                "read_heartbeats": lambda ranks: {r: store.add(f"beat {r}", 0) for r in ranks},
            },
            "sglang.srt.layers": {
                "deep_gemm_wrapper": types.SimpleNamespace(
                    ENABLE_JIT_DEEPGEMM=True, DEEPGEMM_BLACKWELL=False, DEEPGEMM_SCALE_UE8M0=False
                )
            },
            "sglang.srt.layers.dp_attention": {"get_is_extend_in_batch": lambda: self.prefills},
            "sglang.srt.runtime_context": {
                "get_resources": lambda: resources,
                "get_parallel": lambda: SimpleNamespace(max_ep_size=RANKS),
                "get_exec": lambda: SimpleNamespace(moe=moe),
            },
            "sglang.srt.utils": {f"is_{platform}": no for platform in platforms},
            "sglang.srt.utils.aiter": {"use_aiter": no},
            "sglang.srt.utils.device": {"is_device_stream_capturing": no},
        }

    def use(self, backend, hook):
        """Makes a layer's dispatcher. All of a backend share one Buffer."""
        modes = self.utils.DeepEPMode
        kind, mode = {
            "deepep": (self.deepep.DeepEPDispatcher, modes.AUTO),
            "nixl": (self.nixl.NixlEPDispatcher, modes.LOW_LATENCY),
        }[backend]
        self.dispatcher = kind(
            group=dist.group.WORLD,
            router_topk=TOPK,
            num_experts=EXPERTS,
            num_local_experts=EXPERTS // RANKS,
            hidden_size=HIDDEN,
            params_dtype=torch.bfloat16,
            deepep_mode=mode,
            async_finish=True,
            return_recv_hook=hook,
        )

    def dispatch(self, seed, prefills=False):
        """Returns the batch, what has come, and the experts' outputs for that."""
        batch, self.prefills = Batch(self.rank, seed), prefills
        chosen = SimpleNamespace(topk_ids=batch.ids.int(), topk_weights=batch.weights)
        got = self.dispatcher.dispatch(batch.x, chosen)
        rows = dequantise(got.hidden_states, got.hidden_states_scale)
        if prefills:
            return batch, got, batch.run_experts_by_token(rows, got.topk_ids, got.topk_weights)
        return batch, got, batch.run_experts(rows)

    def check(self, batch, out, *absent):
        if self.fp8:
            batch.all_x = [dequantise(*cast_to_fp8(x)) for x in batch.all_x]
        assert_close(out, batch.without(*absent).layer_output())

    def forward(self, seed, *absent, prefills=False):
        batch, got, outputs = self.dispatch(seed, prefills)
        out = self.dispatcher.combine((outputs, got.topk_ids, got.topk_weights))
        self.check(batch, out, *absent)

    # What SGLang's elastic mode does between two forward passes.

    def poll_faults(self):
        """Polls as over a minute of serving, and returns the ranks that are then active."""
        with mock.patch.object(self.nixl, "time") as clock:
            for second in range(0, 60, 2):
                clock.monotonic.return_value = float(second)
                self.nixl.NixlEPBuffer.poll_rank_faults()
        return self.active[: self.size].tolist()

    def scale_up(self, size):
        self.nixl.NixlEPBuffer.on_scale(self.size, size)
        self.size = size

    def retire(self, ranks):
        self.nixl.NixlEPBuffer.on_retire(ranks)
        self.size = min(ranks)
