"""The rows and scales that a dispatch takes, and the form in which it delivers them."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

from expertd import _library as c
from expertd._tensors import Spec, dense, refusal
from expertd._wording import tag_of
from expertd.errors import ArgumentError

Cast = Literal["fp8", "fp8_pow2", "nvfp4"]
ScaleLayout = Literal["row", "column", "ue8m0", "tiled"]

_CASTS = {None: c.BF16, "fp8": c.CAST_FP8, "fp8_pow2": c.CAST_FP8_POW2, "nvfp4": c.CAST_NVFP4}
_SCALE_LAYOUTS = {"row": c.BY_ROW, "column": c.BY_COLUMN, "ue8m0": c.UE8M0, "tiled": c.TILED}


class Payload(NamedTuple):
    format: int
    hidden: int
    dtype: torch.dtype
    scale_words: int
    scale_dtype: torch.dtype
    scale_layout: int
    width: int
    """Elements in a delivered row."""
    strides: tuple[int, int, int]
    """`x_stride` and the two of `x_scales`, as in expertd_dispatch_args."""
    tag: int = 0
    """Stands for the types of opaque rows and scales, on which the ranks must agree."""

    def shape(self, layout: int, experts: int, topk: int, max_tokens: int) -> c.Shape:
        words = self.scale_words
        return c.Shape(layout, self.format, self.hidden, experts, topk, max_tokens, words)

    def inputs(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor | None,
        id_type: int,
        weights_at: int,
    ) -> bytes:
        """Without `ids`, the dispatch reuses its handle."""
        x_stride, row_stride, word_stride = self.strides
        return c.INPUTS.pack(
            x.data_ptr(),
            x_stride,
            0 if scales is None else scales.data_ptr(),
            row_stride,
            word_stride,
            0 if ids is None else ids.data_ptr(),
            id_type,
            ids is None,
            weights_at,
        )

    def scales_spec(self, rows: tuple[int, ...]) -> Spec | None:
        """Unless they are tiled they are [*rows, scales], and the layouts differ in strides."""
        words, dtype = self.scale_words, self.scale_dtype
        if self.format == c.BF16 or words == 0:
            return None
        in_word = 4 // dtype.itemsize
        if self.scale_layout == c.BY_ROW:
            return dense((*rows, words * in_word), dtype)
        if self.scale_layout == c.TILED:
            tiles = (*rows[:-1], -(-rows[-1] // c.TILE_ROWS), words, 32, 4)
            return dense(tiles if in_word == 1 else (*tiles, in_word), dtype)
        if self.scale_layout == c.UE8M0:
            words = -(-words // 4)
        if self.scale_layout == c.UE8M0 or in_word != 1:
            dtype = torch.int32
        return (*rows, words), (words * rows[-1], 1, rows[-1])[-1 - len(rows) :], dtype


def describe_payload(
    x: torch.Tensor,
    scales: torch.Tensor | None,
    cast: Cast | None,
    scale_layout: ScaleLayout,
    tokens: int,
    device: torch.device,
) -> Payload:
    form, layout = _CASTS.get(cast), _SCALE_LAYOUTS.get(scale_layout)
    if form is None or (cast is not None and (scales is not None) != (cast == "nvfp4")):
        raise ArgumentError(
            f"`cast` is {cast!r}; it must be one of {list(_CASTS)}, of which 'nvfp4' takes the "
            "global scale in `scales`, and the FP8 casts take none"
        )
    if layout is None or (layout == c.UE8M0 and form != c.CAST_FP8_POW2):
        raise ArgumentError(
            f"`scale_layout` is {scale_layout!r}; it must be 'row', 'column', 'tiled', or with the "
            "cast 'fp8_pow2' also 'ue8m0'"
        )
    dtype, shape = x.dtype, x.shape
    opaque = cast is None and (scales is not None or dtype is torch.uint8)
    typed = dtype.itemsize == 1 if opaque else dtype is torch.bfloat16
    if not typed or len(shape) != 2 or shape[0] != tokens or x.device != device:
        kind = "FP8 or other bytes" if opaque else "bfloat16"
        raise refusal("x", x, f"{kind} [{tokens}, hidden] on {device}")
    hidden, stride = shape[1], 0
    if not x.is_contiguous():
        if x.stride(1) != 1 or x.stride(0) < hidden:
            raise refusal("x", x, "made of dense rows that do not overlap")
        stride = x.stride(0) * dtype.itemsize
    strides = stride, 0, 0
    if scales is None and opaque:
        return Payload(
            c.BYTES, hidden, dtype, 0, torch.int32, layout, hidden, strides, tag_of(dtype)
        )
    if scales is None:
        delivered = dtype if cast is None else torch.float8_e4m3fn
        words = -(-hidden // c.SCALE_BLOCK)
        return Payload(form, hidden, delivered, words, torch.float32, layout, hidden, strides)
    if opaque:
        words, row_stride, word_stride = _describe_scales(scales, tokens, device)
        strides, tag = (stride, row_stride, word_stride), tag_of(dtype, scales.dtype)
        return Payload(c.FP8, hidden, dtype, words, scales.dtype, layout, hidden, strides, tag)
    if scales.dtype is not torch.float32 or scales.numel() != 1 or scales.device != device:
        raise refusal("scales", scales, f"one float32 on {device}")
    words = -(-hidden // c.FP4_WORD_VALUES)
    return Payload(
        form, hidden, torch.uint8, words, torch.float8_e4m3fn, layout, hidden // 2, strides
    )


def _describe_scales(scales: torch.Tensor, tokens: int, device: torch.device) -> tuple[int, ...]:
    """Returns the words of a row, and in words the strides between rows and between words."""
    if scales.dim() == 2 and len(scales) == tokens and scales.device == device:
        size, width, strides = scales.dtype.itemsize, scales.shape[1], scales.stride()
        # C reads two strides of 0 as dense.
        if size == 4 and width and (strides != (0, 0) or scales.numel() <= 1):
            return width, *strides
        if size == 1 and width and width % 4 == 0 and scales.is_contiguous():
            return width // 4, 0, 0
    kinds = f"float32 or int32 [{tokens}, words], or contiguous bytes [{tokens}, 4 * words]"
    raise refusal("scales", scales, f"{kinds}, on {device}")
