"""The GPU's form of products.Product: a persistent kernel, as a masked grouped product is."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

PROGRAMS = 8


# Triton would compile and load a variant for each kind of value. A load can wait for a combine
# that is already running, and that in turn for this kernel.
@triton.jit(do_not_specialize=["first_expert", "value", "seed", "tiles", "pause_ns"])
def product(
    rows, counts, out, signals, first_expert, value, seed, tiles, pause_ns,
    EXPERTS: tl.constexpr, CAPACITY: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCKS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    for turn in range(tl.program_id(0), EXPERTS * BLOCKS * tiles, tl.num_programs(0)):
        signal = (turn // tiles + seed) % (EXPERTS * BLOCKS)
        expert, first = signal // BLOCKS, signal % BLOCKS * BLOCK_M
        end = tl.minimum(tl.load(counts + expert), first + BLOCK_M)
        if first < end:
            until = globaltimer() + pause_ns
            while globaltimer() < until:
                pass
            lanes = tl.arange(0, LANES)
            for row in range(first, end):
                at = (expert * CAPACITY + row) * HIDDEN + turn % tiles * WIDTH + lanes
                values = tl.load(rows + at, lanes < WIDTH).to(tl.float32)
                tl.store(out + at, values * (first_expert + expert + 1), lanes < WIDTH)
            tl.debug_barrier()
            tl.atomic_add(
                signals + signal, (value + turn % tiles) // (HIDDEN // WIDTH), sem="release"
            )


def launch(job, seed, tiles, of_row, pause):
    experts, capacity, hidden = job.rows.shape
    width = hidden // of_row
    product[(PROGRAMS,)](
        job.rows, job.counts, job.out, job.signals, job.first_expert, job.value, seed, tiles,
        int(pause * 1e9), experts, capacity, hidden, job.block_m, job.blocks, width,
        triton.next_power_of_2(width),
    )  # fmt: skip
