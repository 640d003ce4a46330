"""Causal attention on a paged cache of the shape [blocks, heads, tokens of a block, head size]."""

import itertools

import torch


def write(key, value, key_cache, value_cache, slots, *_, **__):
    (tokens,) = torch.where(slots >= 0)
    block_size = key_cache.size(2)
    blocks, offsets = slots[tokens] // block_size, slots[tokens] % block_size
    key_cache[blocks, :, offsets] = key[tokens]
    value_cache[blocks, :, offsets] = value[tokens]


def _read(cache, blocks, length, heads):
    places = torch.arange(length)
    rows = cache[blocks[places // cache.size(2)].long(), :, places % cache.size(2)]
    return rows.float().repeat_interleave(heads // cache.size(1), dim=1)


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_
):
    spans = itertools.pairwise(query_start_loc.tolist())
    for (first, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        if first == end or length == 0:
            continue
        keys, values = (_read(c, blocks, length, query.size(1)) for c in (key_cache, value_cache))
        scores = torch.einsum("qhd,khd->hqk", query[first:end].float(), keys) * scale
        positions = torch.arange(length - (end - first), length).unsqueeze(1)
        scores.masked_fill_(torch.arange(length) > positions, -torch.inf)
        output[first:end] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), values)
