"""What the expanded layout and the NVFP4 cast must deliver, in plain CPU torch."""

import torch

from allocations import after_each_allocation
from reference import assert_same

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def round_up(count, multiple):
    return count + -count % multiple


def garbage():
    """Fills every output that is allocated meanwhile with bytes that are NaN in every format."""
    return after_each_allocation(lambda tensor: tensor.untyped_storage().fill_(0xFF))


class Expanded:
    """This rank's rows of a batch."""

    def __init__(self, batch, alignment):
        self.batch = batch
        self.counts = [sum(map(len, batch.arrivals(expert))) for expert in batch.local]
        self.padded = [round_up(count, alignment) for count in self.counts]
        self.padding_ends = torch.tensor(self.padded).cumsum(0).tolist()
        self.starts = [0, *self.padding_ends[:-1]]
        self.ends = [start + count for start, count in zip(self.starts, self.counts, strict=True)]
        self.rows = self.padding_ends[-1]
        self.used = torch.cat([torch.arange(*s) for s in zip(self.starts, self.ends, strict=True)])

    def of(self, of_all):
        """The used rows."""
        return torch.cat([self.batch.delivered(of_all, expert) for expert in self.batch.local])

    def weights(self):
        pairs = list(zip(self.batch.all_ids, self.batch.all_weights, strict=True))
        return torch.cat(
            [
                self.batch.delivered([(w * (ids == expert)).sum(1) for ids, w in pairs], expert)
                for expert in self.batch.local
            ]
        )

    def assert_holds(self, got, used_rows, zero_up_to=0):
        got = got.cpu().contiguous()
        assert_same(got[self.used], used_rows)
        unused = torch.ones(zero_up_to, dtype=torch.bool)
        unused[self.used[self.used < zero_up_to]] = False
        assert not got.view(torch.uint8).view(len(got), -1)[:zero_up_to][unused].any()

    def run_experts(self, rows, weights):
        """Expert e multiplies by e + 1, as in Batch. Unused rows become NaN."""
        gains = torch.full((len(rows),), torch.nan)
        gains[self.used] = (torch.tensor(self.batch.local) + 1.0).repeat_interleave(
            torch.tensor(self.counts)
        )
        return (rows.float() * (gains.to(rows.device) * weights)[:, None]).bfloat16()


def cast_to_nvfp4(x, global_scale):
    """Returns packed values and E4M3 scales. Of two nearest values it takes the even code."""
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = global_scale * (blocks.abs().amax(-1, keepdim=True) / 6)
    scales = scales.clamp(max=448).to(torch.float8_e4m3fn)
    values = blocks * (global_scale / scales.float())
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = (values.abs().double()[..., None] - E2M1[even_first]).abs().argmin(-1)
    codes = (even_first[nearest] + 8 * values.signbit()).flatten(-2).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.squeeze(-1)


def untile(scales):
    """[..., tiles, words, 32, 4, 4] bytes as [..., rows, 4 * words]."""
    return scales.transpose(-4, -2).flatten(-2).flatten(-4, -2)
