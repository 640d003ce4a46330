"""Down products that signal their rows as DeepGEMM's and FlashInfer's do, for overlapped combines.

They multiply as the layer of reference.py does, slowly, into rows that hold NaN until then.
"""

import random
import threading
import time

import torch

TILES = 4
"""A signal's rows are written in so many groups of columns, which share out its value."""


class Product:
    """`block_m` is None for one signal an expert. Make it on the stream that will run it."""

    def __init__(self, rows, counts, first_expert, block_m=None, signals=None, value=TILES):
        self.rows, self.counts, self.first_expert, self.value = rows, counts, first_expert, value
        experts, capacity, _ = rows.shape
        self.block_m = block_m or capacity
        self.blocks = -(-capacity // self.block_m)
        self.out = torch.full_like(rows, torch.nan)
        if signals is None:
            signals = torch.zeros(experts * self.blocks, dtype=torch.int32, device=rows.device)
        self.signals = signals.view(torch.int32)
        self._thread = None

    def start(self, seed=0, tiles=TILES, pause=0.0002):
        """Writes in an order that `seed` gives, on the current stream or in a thread."""
        if self.rows.is_cuda:
            from signalling_kernel import launch

            return launch(self, seed, tiles, TILES, pause)
        self._thread = threading.Thread(target=self._write, args=(seed, tiles, pause))
        self._thread.start()

    def join(self):
        if self._thread is not None:
            self._thread.join()

    def _write(self, seed, tiles, pause):
        width = self.rows.shape[2] // TILES
        work = [
            (expert, first, min(first + self.block_m, count), tile)
            for expert, count in enumerate(self.counts.tolist())
            for first in range(0, count, self.block_m)
            for tile in range(tiles)
        ]
        random.Random(seed).shuffle(work)
        time.sleep(50 * pause)
        for expert, first, end, tile in work:
            time.sleep(pause)
            part = expert, slice(first, end), slice(tile * width, (tile + 1) * width)
            self.out[part] = self.rows[part].float() * (self.first_expert + expert + 1)
            self.signals[expert * self.blocks + first // self.block_m] += (
                self.value + tile
            ) // TILES
