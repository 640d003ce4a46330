"""The ElasticBuffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

import expertd
from deep_ep import _peers, _wording
from deep_ep._arguments import naming_wrong_types
from deep_ep._elastic_rows import ElasticRows
from deep_ep._sizes import LEAST_SLOT, WINDOW_ALIGNMENT

# Only the daemon placement uses it, beside the resident kernels of dispatch and combine.
PIPELINE_ENGINE_SMS = 4


def _outside(name: str, feature: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            f"`{name}` is not supported: {feature} is outside expertd, which offers dispatch, "
            "combine, barriers and pipelines"
        )

    return staticmethod(refuse)


class ElasticBuffer(ElasticRows):
    """One rank's end of DeepEP's second interface, for CUDA or CPU tensors."""

    _pipelines = 0

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Holds the current stream until every rank has reached its barrier.

        It comes behind this buffer's earlier calls on any stream, so only `with_cpu_sync`, which
        waits for the device before and after, changes anything.
        """
        with self._lock:
            if with_cpu_sync and self._gpu is not None:
                torch.cuda.synchronize(self._device)
            self._follow()
            self._joined.barrier()
            if with_cpu_sync:
                self._joined.synchronize()

    @staticmethod
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        """The least `num_bytes`: `pp_set_config` takes the pipeline's memory by itself."""
        return WINDOW_ALIGNMENT

    @naming_wrong_types
    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Collective. It waits for the device, and drops what has been sent and not received."""
        shared = {
            "`num_max_tensor_bytes`": num_max_tensor_bytes,
            "`num_max_inflight_tensors`": num_max_inflight_tensors,
        }
        _peers.agree(_peers.all_gather_over(self.group), shared)
        if num_max_tensor_bytes <= 0 or num_max_inflight_tensors <= 0:
            raise expertd.ArgumentError(
                f"`num_max_tensor_bytes` is {num_max_tensor_bytes} and `num_max_inflight_tensors` "
                f"is {num_max_inflight_tensors}; both must be positive"
            )
        with self._lock:
            self.barrier(with_cpu_sync=True)
            if len(self._groups) > 1:
                self._groups.pop().close()
            self._pipelines += 1
            pipeline = expertd.Group(
                self._roster.renamed(f"pp{self._pipelines}"),
                device=self._device,
                sms=PIPELINE_ENGINE_SMS,
                slot_bytes=LEAST_SLOT,
                timeout=self._timeout,
                pipe_bytes=num_max_tensor_bytes,
                pipe_depth=num_max_inflight_tensors,
                reword=_wording.for_elastic,
            )
            self._groups.append(pipeline)

    def pp_send(self, t: torch.Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        """Sends to any other rank, on the current stream."""
        self._pipe(expertd.Group.send, t, dst_rank_idx, num_sms)

    def pp_recv(self, t: torch.Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        """Fills `t` with that rank's next tensor, which has as many bytes."""
        self._pipe(expertd.Group.receive, t, src_rank_idx, num_sms)

    def _pipe(self, call: Callable[..., None], t: torch.Tensor, peer: int, num_sms: int) -> None:
        with self._lock:
            if self._joined is self._groups[-1]:
                raise expertd.Error("`pp_send` and `pp_recv` need `pp_set_config` first")
            self._follow()
            call(self._groups[-1], t, peer, sms=self._sms(num_sms))

    def _follow(self) -> None:
        if self._gpu is not None:
            self._gpu.order.follow()

    get_engram_storage_size_hint = _outside("get_engram_storage_size_hint", "Engram")
    engram_write = _outside("engram_write", "Engram")
    engram_fetch = _outside("engram_fetch", "Engram")
    get_agrs_num_max_session_bytes = _outside("get_agrs_num_max_session_bytes", "all-gather")
    get_agrs_buffer_size_hint = _outside("get_agrs_buffer_size_hint", "all-gather")
    create_agrs_session = _outside("create_agrs_session", "all-gather")
    destroy_agrs_session = _outside("destroy_agrs_session", "all-gather")
    agrs_new_session = _outside("agrs_new_session", "all-gather")
    agrs_set_config = _outside("agrs_set_config", "all-gather")
    agrs_get_inplace_tensor = _outside("agrs_get_inplace_tensor", "all-gather")
    all_gather = _outside("all_gather", "all-gather")
