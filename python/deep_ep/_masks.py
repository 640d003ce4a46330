"""A Buffer's calls for going on without lost ranks."""

from __future__ import annotations

import torch

import expertd
from deep_ep._arguments import refusal
from deep_ep._base import BufferBase
from deep_ep._streams import Gpus

# A caller cleans the mask both to readmit a slow rank and before it drops a hung one. Nothing tells
# the two apart, so the wait for a masked rank is short of the timeout.
READMISSION_SECONDS = 10.0


def write_mask(
    mask_status: torch.Tensor, ranks: int, groups: list[expertd.Group], gpus: Gpus
) -> None:
    """Writes 1 for each rank that any of `groups` goes without, in the current stream's order."""
    if mask_status.dtype is not torch.int32 or mask_status.numel() != ranks:
        raise refusal("mask_status", mask_status, f"torch.int32 [{ranks}]")
    # A tensor that was made in inference mode can be written to only in that mode.
    with torch.inference_mode(mask_status.is_inference()):
        mask_status.zero_()
        for group in groups:
            if gpu := gpus[group.device]:
                gpu.order.follow()
            mask_status |= group.masked().to(mask_status.device).view_as(mask_status)


class MaskCalls(BufferBase):
    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """With `mask`, all ranks' low-latency calls go on without that rank.

        Without it the call only confirms that the rank is not masked.
        """
        self._require_shrink()
        if not 0 <= rank_to_mask < self.group_size:
            raise expertd.ArgumentError(
                f"`rank_to_mask` is {rank_to_mask}; it must be from 0 to {self.group_size - 1}"
            )
        with self._lock:
            groups = self._windows.masking()
            if mask and not groups:
                raise expertd.Error("ranks can be masked only after the first low-latency dispatch")
            if mask:
                for group in groups:
                    group.mask(rank_to_mask)
            elif any(group.masked()[rank_to_mask] for group in groups):
                raise expertd.Error(
                    f"`mask=False` cannot readmit rank {rank_to_mask}, which has lost count of the "
                    "calls; all ranks must call low_latency_clean_mask_buffer()",
                    "UNIMPLEMENTED",
                )

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Writes 1 for each masked rank and 0 for the others, in the current stream's order."""
        self._require_shrink()
        with self._lock:
            write_mask(mask_status, self.group_size, self._windows.masking(), self._gpus)

    def low_latency_clean_mask_buffer(self) -> None:
        """Collective among the living: starts afresh with all ranks that call it.

        It waits for the device. Graphs stay valid; handles and hooks do not.
        """
        self._require_shrink()
        with self._lock:
            for group in self._windows.masking():
                group.reset(wait=READMISSION_SECONDS)

    def _require_shrink(self) -> None:
        if not self.enable_shrink:
            raise expertd.ArgumentError("the mask calls need a Buffer with `enable_shrink`")
