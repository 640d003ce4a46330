"""The buffers that sequences share, since making one takes far longer than a sequence does."""

from typing import NamedTuple

import torch
import torch.distributed as dist

import deep_ep

# These bound what the flows draw for `Buffer`.
MAX_PREFILL_SMS = 20
MAX_PREFILL_HIDDEN = 2048
MAX_LOCAL_EXPERTS = 8
MAX_DECODE_TOKENS = 16
MAX_DECODE_HIDDEN = 7168


class Shape(NamedTuple):
    hidden: int
    local_experts: int
    topk: int
    largest_batch: int
    alignment: int
    sms: int
    scale_words: int
    scale_type: torch.dtype


# DeepEP compiles ElasticBuffer's kernels for each shape, so there are few. The first is largest.
ELASTIC_SHAPES = (
    Shape(512, 8, 8, 40, 16, 7, 4, torch.float32),
    Shape(256, 4, 4, 16, 1, 4, 2, torch.float32),
    Shape(1024, 2, 3, 12, 8, 0, 2, torch.int32),
    Shape(256, 1, 1, 7, 128, 2, 1, torch.float32),
)


class Buffers:
    """`variant`, which is False or True, decides the constructors' arguments.

    `announce` is given the name of each call before the call is made.
    """

    def __init__(self, device, variant, announce=lambda call: None):
        self.group, self.announce = dist.group.WORLD, announce
        self.rank, self.ranks, self.device = self.group.rank(), self.group.size(), device
        config = deep_ep.Config(MAX_PREFILL_SMS, 6, 256)
        nvl_bytes = config.get_nvl_buffer_size_hint(2 * MAX_PREFILL_HIDDEN, self.ranks)
        # DeepEP allows a process only one Buffer in low-latency mode. It serves prefill too.
        self.decode = self._new_decode(nvl_bytes, variant)
        self.prefill = (
            self.decode,
            deep_ep.Buffer(self.group, nvl_bytes, explicitly_destroy=True),
        )
        self.elastic = tuple(self._new_elastic(first, variant) for first in (False, True))
        self._decode_shape = self._receive = None
        # Only `clean_low_latency_buffer` lets DeepEP change the number of experts. With
        # `enable_shrink`, that call hangs unless each rank polls between a peer's two barriers,
        # which ranks that take turns on a GPU do not.
        self.decode_experts = (3,) if variant else (1, 2, 3, MAX_LOCAL_EXPERTS)

    def _new_decode(self, nvl_bytes, variant):
        rdma_bytes = deep_ep.Buffer.get_low_latency_rdma_size_hint(
            MAX_DECODE_TOKENS, MAX_DECODE_HIDDEN, self.ranks, MAX_LOCAL_EXPERTS * self.ranks
        )
        return deep_ep.Buffer(
            self.group,
            nvl_bytes,
            rdma_bytes,
            low_latency_mode=True,
            num_qps_per_rank=MAX_LOCAL_EXPERTS * (1 + variant),
            explicitly_destroy=True,
            enable_shrink=variant,
        )

    def _new_elastic(self, first, variant):
        shape = ELASTIC_SHAPES[0]
        size = {
            "hidden": shape.hidden,
            "num_topk": shape.topk if first else 0,
            "use_fp8_dispatch": variant,
        }
        options = {
            "num_max_tokens_per_rank": shape.largest_batch,
            "allow_hybrid_mode": first,
            "allow_multiple_reduction": first != variant,
        }
        if variant:
            hint = deep_ep.ElasticBuffer.get_buffer_size_hint(self.group, **size, **options)
            size = {"num_bytes": hint}
        if self.device.type == "cpu":
            options["device"] = self.device  # Only expertd takes CPU tensors, or this argument.
        return deep_ep.ElasticBuffer(
            self.group,
            **size,
            **options,
            deterministic=not first,
            prefer_overlap_with_compute=first or variant,
            num_allocated_qps=8 if variant else 0,
            explicitly_destroy=True,
        )

    def defer(self, receive):
        """Keeps a receive hook, so that other flows' calls may come before it."""
        self._receive = receive

    def receive(self):
        receive, self._receive = self._receive, None
        if receive is not None:
            receive()

    def ready_for_decode(self, shape):
        """DeepEP's next send would wipe an outstanding hook's flags, and a new shape needs none."""
        self.receive()
        if shape != self._decode_shape:
            self.meet()
            if not self.decode.enable_shrink:
                self.decode.clean_low_latency_buffer(*shape)
            self._decode_shape = shape

    def meet(self, drained=True):
        """Waits on the host for all ranks, and with `drained` for their kernels too.

        Ranks that share a GPU without MPS take turns. A kernel that waits for a peer uses up its
        turns, and so each of that peer's copies takes milliseconds.
        """
        if self.device.type == "cuda":
            if drained:
                torch.cuda.synchronize()
            dist.all_reduce(torch.zeros(1))

    def destroy(self):
        self.announce("destroying the buffers")
        self.meet()
        dist.barrier()
        for buffer in (*self.elastic, *self.prefill):
            buffer.destroy()
