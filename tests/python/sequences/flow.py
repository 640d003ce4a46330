"""What the three kinds of flow have in common."""

import torch

from sequences.draws import Draws


class Flow:
    """`shared` gives the same choices on all ranks, and `own` gives each rank its own."""

    def __init__(self, name, buffers, record):
        self.name, self.buffers, self.record = name, buffers, record
        self.rank, self.ranks, self.device = buffers.rank, buffers.ranks, buffers.device
        self.shared, self.own = Draws(name), Draws(f"{name} on rank {self.rank}")
        self.step = ""

    def calls(self):
        """Makes the calls, and yields wherever those of another flow may come."""
        raise NotImplementedError

    def begin(self, step, **options):
        """Names the results that follow, with the options that explain a failure."""
        listed = ", ".join(f"{name}={value}" for name, value in options.items())
        self.step = f"{self.name}, {step}({listed})"
        self.buffers.announce(self.step)

    def meet(self):
        """Comes last before a collective call, so that the ranks launch their kernels together."""
        self.buffers.meet(drained=False)

    def equal(self, what, got, want):
        self.record.equal(f"{self.step}: {what}", got, want)

    def same(self, what, got, want, order=None):
        self.record.same(f"{self.step}: {what}", got, want, order)

    def near(self, what, got, want, order):
        self.record.near(f"{self.step}: {what}", got, want, order)

    def sum(self, what, got, terms, dtype=torch.bfloat16):
        self.record.sum(f"{self.step}: {what}", got, terms, dtype)

    def place(self, tensor):
        """A copy on the device, which is often a part of a larger tensor.

        An empty one never is: DeepEP traps if just one of the ids and the weights has an address.
        """
        spare = self.own.pick(0, 0, 1, 3) if tensor.numel() else 0
        shape = (len(tensor) + 2 * spare, *tensor.shape[1:])
        whole = torch.empty(shape, dtype=tensor.dtype, device=self.device)
        return whole[spare : spare + len(tensor)].copy_(tensor)

    def place_payload(self, rows, scales):
        """This rank's `x`. Its scales lie by row or by column."""
        x = self.place(rows[self.rank])
        if scales is None:
            return x
        own = scales[self.rank]
        return x, self.place(own) if self.own.chance() else self.place(own.T).T

    def place_bias(self, biases):
        placed = tuple(self.place(bias) for bias in biases)
        if len(placed) == 1:
            return self.own.pick(placed[0], (placed[0], None), (None, placed[0]))
        return placed or None

    def statistics(self, size, dtype):
        """Counters that hold 5 already, or None."""
        wanted = self.own.chance(0.4)
        return torch.full((size,), 5, dtype=dtype, device=self.device) if wanted else None

    def wait(self, event, asynchronous):
        if not asynchronous:
            self.equal("event", event.event, None)
        elif self.own.chance():
            event.current_stream_wait(release_handle=self.own.chance())
        else:
            with event:
                pass

    def spoil(self, *tensors):
        """Overwrites tensors that are the caller's again. A handle must not depend on them."""
        for tensor in tensors:
            if isinstance(tensor, tuple):
                self.spoil(*tensor)
            elif tensor is not None and self.own.chance():
                with torch.inference_mode():
                    tensor.zero_()
