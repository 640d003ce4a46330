"""`ElasticBuffer.dispatch`, `combine` and `barrier`."""

import torch

from sequences import reference
from sequences.buffers import ELASTIC_SHAPES
from sequences.flow import Flow
from sequences.record import Order


class Elastic(Flow):
    def calls(self):
        self.draw_batch()
        self.dispatch()
        for _ in range(self.shared.pick(0, 1, 1, 1, 2)):
            yield
            if self.shared.chance(0.3):
                self.dispatch_again()
                yield
            if self.shared.chance(0.1):
                self.begin("barrier")
                self.meet()
                self.buffer.barrier(self.own.chance(), self.own.chance(), self.shared.chance())
            self.combine()

    def draw_batch(self):
        draws = self.shared
        self.buffer = draws.choice(self.buffers.elastic)
        self.shape = shape = draws.choice(ELASTIC_SHAPES)
        self.experts = shape.local_experts * self.ranks
        self.topk = min(shape.topk, self.experts)
        self.expand, self.synced = draws.chance(), draws.chance()
        self.counts = draws.token_counts(self.ranks, shape.largest_batch)
        self.ids = torch.cat(draws.routing(self.counts, self.experts, self.topk))
        self.sources = torch.arange(self.ranks).repeat_interleave(torch.tensor(self.counts))
        reached = reference.reached_ranks(self.ids, shape.local_experts, self.ranks)
        self.coming = reached[:, self.rank].nonzero()[:, 0]
        by_expert = reference.expert_counts(self.ids, self.experts).view(self.ranks, -1)
        self.unaligned = by_expert[self.rank]
        self.aligned = reference.round_up(self.unaligned, shape.alignment)
        self.starts = (self.aligned.cumsum(0) - self.aligned).int()
        self.plan_rows()

    def plan_rows(self):
        """Works out the tokens that this rank's rows hold, and how many rows there are."""
        shape = self.shape
        most = self.ranks * shape.largest_batch
        if not self.expand:
            self.tokens, self.runs = self.coming, self.sources[self.coming]
            self.places, self.used = torch.arange(len(self.tokens)), len(self.tokens)
        else:
            self.runs, self.tokens, self.slots = reference.by_expert(
                self.ids, shape.local_experts, self.rank
            )
            within = torch.arange(len(self.runs)) - torch.searchsorted(self.runs, self.runs)
            self.places, self.used = self.starts[self.runs] + within, int(self.aligned.sum())
            most *= min(self.topk, shape.local_experts)
            padding = (shape.alignment - 1) * shape.local_experts
            most = reference.round_up(most + padding, shape.alignment)
        self.size = self.used if self.synced else most

    def mine(self, tensor):
        return tensor.split(self.counts)[self.rank]

    def stream_options(self):
        """They come last, since an event must follow the kernels that make the inputs."""
        after, capture = self.own.chance(0.3), self.buffer.capture
        return {
            "previous_event": capture() if after else None,
            "previous_event_before_epilogue": capture() if self.own.chance(0.2) else None,
            "async_with_compute_stream": after or self.own.chance(0.3),
            "allocate_on_comm_stream": after,
            "num_qps": self.shared.pick(0, 0, 2),
        }

    def send(self, step, **arguments):
        """A dispatch of new rows, with the checks that do not depend on how it is routed."""
        shape, draws = self.shape, self.shared
        words = draws.pick(0, shape.scale_words)
        rows, scales = draws.payload(self.counts, shape.hidden, words, shape.scale_type)
        weights = draws.weights(*self.ids.shape) if draws.chance(0.75) else None
        form = {
            "do_expand": self.expand,
            "do_zero_padding": self.expand and draws.chance(),
            "use_tma_aligned_col_major_sf": self.own.chance(),
        }
        self.begin(step, shape=ELASTIC_SHAPES.index(shape), synced=self.synced, **form)
        x = self.place_payload(rows, scales)
        placed = None if weights is None else self.place(self.mine(weights))
        options = self.stream_options()
        self.meet()
        got, got_ids, got_weights, handle, event = self.buffer.dispatch(
            x,
            topk_weights=placed,
            num_experts=self.experts,
            num_sms=shape.sms,
            **arguments,
            **form,
            **options,
        )
        self.wait(event, options["async_with_compute_stream"])
        got, got_scales = got if words else (got, None)
        rows = torch.cat(rows)
        # A dispatch by handle must put each token where the handle's own dispatch did.
        if "handle" not in arguments:
            runs = None if self.buffer.deterministic else self.runs
            self.order = Order(got[: self.used, :8], rows[self.tokens, :8], self.places, runs)
        padded = form["do_zero_padding"]
        self.check_rows("x", got, rows[self.tokens], padded)
        if words:
            self.check_rows("scales", got_scales, torch.cat(scales)[self.tokens], padded)
            self.check_strides(got_scales, form["use_tma_aligned_col_major_sf"])
        self.check_routing(got_ids, got_weights, weights, padded)
        self.sent, self.outputs = self.mine(rows), self.run_experts(got)
        self.spoil(x, placed, got, got_scales, got_ids, got_weights)
        return handle

    def check_rows(self, what, got, want, padded):
        self.equal(f"rows of {what}", len(got), self.size)
        self.same(what, got[: self.used], want, self.order)
        if padded:
            gaps = torch.ones(self.used, dtype=torch.bool).index_fill(0, self.places, False)
            rows = gaps.nonzero()[:, 0]
            zeros = torch.zeros(len(rows), *want.shape[1:], dtype=want.dtype)
            self.same(f"padding of {what}", got[: self.used], zeros, Order(rows, None, rows))

    def check_strides(self, scales, by_column):
        if self.size > 1 and scales.shape[1] > 1:
            want = (1, reference.round_up(self.size, 4)) if by_column else (scales.shape[1], 1)
            self.equal("scales' strides", scales.stride(), want)

    def check_routing(self, got_ids, got_weights, weights, padded):
        if self.expand:
            self.equal("ids", got_ids, None)
        else:
            ids = reference.local_ids(self.ids[self.tokens], self.shape.local_experts, self.rank)
            self.check_rows("ids", got_ids, ids, False)
        if weights is None:
            self.equal("weights", got_weights, None)
        else:
            want = weights[self.tokens, self.slots] if self.expand else weights[self.tokens]
            self.check_rows("weights", got_weights, want, padded)

    def run_experts(self, got):
        """Rows that hold no token give NaN, which combine must not read."""
        numbers = torch.full((len(self.places),), self.rank)
        if self.expand:
            numbers = self.runs + self.rank * self.shape.local_experts
        places = self.places.to(self.device)
        outputs = torch.full(got.shape, torch.nan, dtype=torch.bfloat16, device=self.device)
        outputs[places] = reference.run_experts(got[places], numbers.to(self.device))
        return outputs

    def dispatch(self):
        shape, copied = self.shape, self.own.chance(0.7)
        ids = self.place(self.mine(self.ids))
        totals = self.statistics(shape.local_experts, torch.int32)
        stated = shape.largest_batch != self.buffer.num_max_tokens_per_rank or self.own.chance()
        self.handle = self.send(
            "dispatch",
            topk_idx=ids,
            cumulative_local_expert_recv_stats=totals,
            num_max_tokens_per_rank=shape.largest_batch if stated else None,
            expert_alignment=None if shape.alignment == 1 else shape.alignment,
            do_handle_copy=copied,
            do_cpu_sync=self.synced and self.own.pick(True, None),
        )
        if totals is not None:
            self.same("statistics", totals, self.unaligned + 5)
        self.held_ids = None if copied else ids
        if copied:
            self.spoil(ids)
        self.check_handle(self.handle)

    def check_handle(self, handle):
        shape, came = self.shape, len(self.coming)
        by_source = torch.bincount(self.sources[self.coming], minlength=self.ranks)
        ends = self.starts + (self.unaligned if self.expand else self.aligned)
        fields = {
            "num_recv_tokens": came if self.synced else self.ranks * shape.largest_batch,
            "num_recv_tokens_per_expert_list": self.aligned.tolist() if self.synced else [],
            "do_expand": self.expand,
            "num_experts": self.experts,
            "expert_alignment": shape.alignment,
            "num_max_tokens_per_rank": shape.largest_batch,
        }
        for name, want in fields.items():
            self.equal(name, getattr(handle, name), want)
        tensors = {
            "psum_num_recv_tokens_per_scaleup_rank": by_source.cumsum(0).int(),
            "psum_num_recv_tokens_per_expert": ends,
            "num_unaligned_recv_tokens_per_expert": self.unaligned,
            "topk_idx": self.mine(self.ids),
        }
        for name, want in tensors.items():
            self.same(name, getattr(handle, name), want)
        within = torch.cat([torch.arange(count) for count in self.counts])
        origins = (self.sources * shape.largest_batch + within)[self.coming].int()
        got = handle.recv_src_metadata[:came, 0]
        if self.expand:
            self.same("recv_src_metadata", got.sort().values, origins)
        else:
            self.same("recv_src_metadata", got, origins, self.order)

    def dispatch_again(self):
        handle = self.send("dispatch by handle", handle=self.handle)
        self.equal("the handle is the same", handle is self.handle, True)

    def changed_ids(self):
        """Without `do_handle_copy`, a caller can take a whole rank out of a token's sum."""
        ids = self.mine(self.ids)
        if self.held_ids is None or self.own.chance():
            return ids
        dropped = self.own.uniform_tensor(len(ids), self.ranks) < 0.3
        owners = (ids // self.shape.local_experts).clamp(min=0)
        return ids.masked_fill(dropped.gather(1, owners), -1)

    def hold(self, ids):
        if self.held_ids is not None and not torch.equal(self.held_ids.cpu(), ids):
            with torch.inference_mode():
                self.held_ids.copy_(ids)

    def combine(self):
        shape, draws, ids = self.shape, self.shared, self.changed_ids()
        self.hold(ids)
        buffer = self.buffer if draws.chance(0.8) else draws.choice(self.buffers.elastic)
        # DeepEP traps on weights when expanded rows go to their owners unsummed.
        weighted = draws.chance(0.4) and (buffer.allow_multiple_reduction or not self.expand)
        biases = self.own.biases(len(ids), shape.hidden)
        last = int(self.starts[-1] + self.unaligned[-1])
        rows = self.own.pick(self.size, self.used, last) if self.expand else self.size
        self.begin(
            "combine",
            expand=self.expand,
            same_buffer=buffer is self.buffer,
            changed=not torch.equal(ids, self.mine(self.ids)),
            trimmed=rows < self.size,
            biases=len(biases),
        )
        y = self.place(self.outputs[:rows])
        weights = None
        if weighted:
            weights = self.place((y[:, 0] if self.expand else y[:, : self.topk]).float())
        bias, options = self.place_bias(biases), self.stream_options()
        self.meet()
        out, out_weights, event = buffer.combine(
            y, self.handle, weights, bias, num_sms=self.own.pick(0, shape.sms), **options
        )
        self.wait(event, options["async_with_compute_stream"])
        self.check_combine(ids, out, out_weights, biases, weighted)
        self.hold(self.mine(self.ids))
        self.spoil(y, weights, bias, out, out_weights)

    def check_combine(self, ids, out, out_weights, biases, weighted):
        local = self.shape.local_experts
        if self.expand:
            outputs, used = reference.run_experts(self.sent[:, None], ids), ids >= 0
            weights = outputs[..., 0]
        else:
            outputs = reference.run_experts(self.sent[:, None], torch.arange(self.ranks))
            used = reference.reached_ranks(ids, local, self.ranks)
            # A slot's weight is the one from its expert's rank, and not a sum as in `Buffer`.
            weights = outputs[..., : self.topk].gather(1, (ids // local).clamp(min=0)[:, None])[
                :, 0
            ]
        self.sum("x", out, reference.terms_of(outputs, used, biases))
        if weighted:
            self.same("weights", out_weights, torch.where(ids >= 0, weights.float(), 0))
        else:
            self.equal("weights", out_weights, None)
