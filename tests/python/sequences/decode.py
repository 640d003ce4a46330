"""`Buffer.low_latency_dispatch` and `low_latency_combine`."""

import torch
from torch.nn.functional import pad

from sequences import reference
from sequences.buffers import MAX_DECODE_HIDDEN, MAX_DECODE_TOKENS
from sequences.flow import Flow
from sequences.record import Order

# DeepEP has its kernels for a few hidden sizes only, and for top-k up to 11.
HIDDEN, MAX_TOPK = 2048, 11
CHANGES = ("mask", "reorder", "repeat", "narrow", "widen", "trim", "lengthen")


class Decode(Flow):
    def calls(self):
        self.draw_batch()
        yield from self.dispatch()
        for _ in range(self.shared.pick(0, 1, 1, 1, 2)):
            yield
            yield from self.combine()

    def draw_batch(self):
        draws, self.buffer = self.shared, self.buffers.decode
        self.hidden = MAX_DECODE_HIDDEN if draws.chance(0.1) else HIDDEN
        self.most = draws.pick(4, 8, MAX_DECODE_TOKENS) if self.hidden == HIDDEN else 4
        self.local = draws.choice(self.buffers.decode_experts)
        self.experts = self.local * self.ranks
        self.topk = min(self.experts, draws.pick(1, 2, 4, 8, MAX_TOPK))
        self.counts = draws.token_counts(self.ranks, self.most)
        self.ids = draws.routing(self.counts, self.experts, self.topk)
        self.rows = draws.payload(self.counts, self.hidden)[0]

    def ending(self):
        """How a call ends. All ranks agree on hooks, but each chooses whether to use an event."""
        self.begin("the last hook, and clean_low_latency_buffer")
        self.buffers.ready_for_decode((self.most, self.hidden, self.experts))
        hooked = self.shared.chance()
        return {"return_recv_hook": hooked, "async_finish": not hooked and self.own.chance(0.4)}

    def finish(self, ending, event, hook):
        self.wait(event, ending["async_finish"])
        self.equal("has a hook", hook is not None, ending["return_recv_hook"])
        if hook is not None:
            self.buffers.defer(hook)
            yield
            self.buffers.receive()

    def dispatch(self):
        fp8, rounded = self.shared.chance(), self.shared.chance()
        cast = {
            "use_fp8": fp8,
            "round_scale": rounded,
            "use_ue8m0": fp8 and rounded and self.shared.chance(),
        }
        ending = self.ending()
        self.begin("low_latency_dispatch", **cast, **ending)
        x, ids = self.place(self.rows[self.rank]), self.place(self.ids[self.rank])
        totals = self.statistics(self.local, torch.int32)
        waits = self.statistics(self.ranks, torch.int64)
        self.meet()
        got, counts, self.handle, event, hook = self.buffer.low_latency_dispatch(
            x,
            ids,
            self.most,
            self.experts,
            cumulative_local_expert_recv_stats=totals,
            dispatch_wait_recv_cost_stats=waits,
            **cast,
            **ending,
        )
        yield from self.finish(ending, event, hook)
        want = reference.expert_counts(torch.cat(self.ids), self.experts).view(self.ranks, -1)
        self.same("counts", counts, want[self.rank])
        if totals is not None:
            self.same("statistics", totals, want[self.rank] + 5)
        self.check_waits(waits)
        self.take_rows(got, counts, **cast)
        self.spoil(x, ids, got, counts)

    def check_waits(self, waits):
        if waits is not None:
            self.same("waits only grow", waits >= 5, torch.ones(self.ranks, dtype=torch.bool))

    def take_rows(self, got, counts, use_fp8, round_scale, use_ue8m0):
        """Checks what came, and runs the experts on it."""
        capacity = self.ranks * self.most
        experts, tokens, _ = reference.by_expert(torch.cat(self.ids), self.local, self.rank)
        places = (
            experts * capacity + torch.arange(len(experts)) - torch.searchsorted(experts, experts)
        )
        rows = torch.cat(self.rows)
        if use_fp8:
            got, got_scales = got
            rows, scales = reference.cast_to_fp8(rows, round_scale)
        self.equal("shape", got.shape, (self.local, capacity, self.hidden))
        order = Order(got.flatten(0, 1)[:, :8], rows[tokens, :8], places, experts)
        self.same("x", got.flatten(0, 1), rows[tokens], order)
        if use_fp8:
            scales = reference.pack_ue8m0(scales) if use_ue8m0 else scales
            self.equal("scales' strides", got_scales.stride()[1:], (1, capacity))
            # DeepEP multiplies by a rounded 1 / 448, where expertd divides.
            check = self.same if round_scale else self.near
            check("scales", got_scales.flatten(0, 1), scales[tokens], order)
        self.sent = rows.split(self.counts)[self.rank]
        numbers = torch.arange(self.local, device=self.device) + self.rank * self.local
        unused = torch.arange(capacity, device=self.device) >= counts[:, None]
        self.outputs = reference.run_experts(got, numbers[:, None])
        self.outputs.masked_fill_(unused[..., None], torch.nan)

    def changed_ids(self):
        """Combine may name any of the experts that a token went to, in any slot."""
        ids, draws = self.ids[self.rank], self.own
        changes = draws.sample(CHANGES, draws.pick(0, 1, 2))
        if "mask" in changes:
            ids = draws.masked(ids)
        if "reorder" in changes:
            ids = ids.gather(1, draws.uniform_tensor(*ids.shape).argsort(1))
        if "repeat" in changes:
            ids = ids.gather(1, (draws.uniform_tensor(*ids.shape) * self.topk).long())
        if "narrow" in changes:
            ids = ids[:, : draws.randint(1, self.topk)]
        if "widen" in changes:
            ids = pad(ids, (draws.randint(0, MAX_TOPK - ids.shape[1]), 0), value=-1)
        if "trim" in changes:
            ids = ids[: draws.randint(0, len(ids))]
        if "lengthen" in changes:
            ids = pad(ids, (0, 0, 0, draws.randint(0, self.most - len(ids))), value=-1)
        return ids, changes

    def combine(self):
        ids, changes = self.changed_ids()
        weights = self.own.weights(*ids.shape)
        ending, zero_copy = self.ending(), self.own.chance(0.3)
        self.begin("low_latency_combine", changes=changes, zero_copy=zero_copy, **ending)
        y = self.outputs.clone()
        if zero_copy:
            self.buffer.get_next_low_latency_combine_buffer(self.handle).copy_(y)
            y.fill_(torch.nan)
        routing = self.place(ids), self.place(weights)
        given = self.place(self.own.rows(len(ids), self.hidden)) if self.own.chance(0.4) else None
        waits = self.statistics(self.ranks, torch.int64)
        self.meet()
        out, event, hook = self.buffer.low_latency_combine(
            y,
            *routing,
            self.handle,
            zero_copy=zero_copy,
            out=given,
            combine_wait_recv_cost_stats=waits,
            **ending,
        )
        yield from self.finish(ending, event, hook)
        sent = pad(self.sent.float(), (0, 0, 0, self.most))[: len(ids)]
        outputs = reference.run_experts(sent[:, None], ids)
        self.sum("x", out, reference.terms_of(outputs, weights * (ids >= 0)))
        if given is not None:
            self.equal("the result is `out`", out.data_ptr() == given.data_ptr(), True)
        self.check_waits(waits)
        self.spoil(y, routing, out)
