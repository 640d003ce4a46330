"""`Buffer.get_dispatch_layout`, `dispatch` and `combine`."""

import torch

import deep_ep
from sequences import reference
from sequences.buffers import MAX_LOCAL_EXPERTS, MAX_PREFILL_HIDDEN, MAX_PREFILL_SMS
from sequences.flow import Flow

MAX_TOKENS = 40


class Prefill(Flow):
    def calls(self):
        self.draw_batch()
        layout = self.layout()
        yield
        self.dispatch(layout)
        for _ in range(self.shared.pick(0, 1, 1, 1, 2)):
            yield
            if self.shared.chance(0.3):
                self.dispatch_again()
                yield
            self.combine()

    def draw_batch(self):
        draws = self.shared
        self.buffer = draws.choice(self.buffers.prefill)
        self.sms = draws.pick(2, 4, 10, MAX_PREFILL_SMS)
        self.local = draws.pick(1, 2, 5, MAX_LOCAL_EXPERTS)
        self.experts = self.local * self.ranks
        self.topk = min(self.experts, draws.pick(1, 2, 4, 8, 13))
        self.counts = draws.token_counts(self.ranks, MAX_TOKENS)
        ids = torch.cat(draws.routing(self.counts, self.experts, self.topk))
        if draws.chance(0.15):
            ids[:, -1] = ids[:, 0]
        # The layout, and not `topk_idx`, decides where a token goes. It may name more or less.
        self.change = draws.pick("none", "none", "layout drops", "ids drop")
        self.ids = draws.masked(ids) if self.change == "ids drop" else ids
        self.layout_ids = draws.masked(ids) if self.change == "layout drops" else ids
        self.reached = reference.reached_ranks(self.layout_ids, self.local, self.ranks)
        self.coming = self.reached[:, self.rank]
        self.came = int(self.coming.sum())

    def mine(self, tensor):
        return tensor.split(self.counts)[self.rank]

    def stream_options(self):
        """They come last, since the event must follow the kernels that make the inputs."""
        after, asynchronous = self.own.chance(0.4), self.own.chance(0.4)
        return {
            "previous_event": self.buffer.capture() if after else None,
            "async_finish": asynchronous,
            "allocate_on_comm_stream": after and asynchronous and self.own.chance(),
        }

    def config(self):
        """All calls with one handle have the same number of SMs, as DeepEP needs."""
        if self.shared.chance():
            deep_ep.Buffer.set_num_sms(self.sms)
            return None
        return deep_ep.Config(self.sms, self.shared.pick(1, 6, 16), self.shared.pick(64, 256))

    def layout(self):
        ids, reached = self.mine(self.layout_ids), self.mine(self.reached)
        want = {
            "num_tokens_per_rank": reached.sum(0).int(),
            "num_tokens_per_expert": reference.expert_counts(ids, self.experts),
            "is_token_in_rank": reached,
        }
        if self.own.chance(0.25):
            return {name: self.place(tensor) for name, tensor in want.items()}
        self.begin("get_dispatch_layout")
        placed, options = self.place(ids), self.stream_options()
        by_rank, by_node, by_expert, in_rank, event = self.buffer.get_dispatch_layout(
            placed, self.experts, **options
        )
        self.wait(event, options["async_finish"])
        layout = dict(zip(want, (by_rank, by_expert, in_rank), strict=True))
        for name, tensor in layout.items():
            self.same(name, tensor, want[name])
        self.spoil(placed)
        return {**layout, "num_tokens_per_rdma_rank": by_node}

    def draw_payload(self):
        draws = self.shared
        if draws.chance(0.6):
            return draws.payload(self.counts, draws.pick(48, 128, 384, MAX_PREFILL_HIDDEN))
        hidden = draws.pick(128, 512, MAX_PREFILL_HIDDEN)
        words, dtype = draws.pick((hidden // 128, torch.float32), (-(-hidden // 512), torch.int32))
        return draws.payload(self.counts, hidden, words, dtype)

    def dispatch(self, layout):
        with_ids, alignment = self.shared.chance(0.85), self.shared.pick(1, 1, 4, 128)
        worst = 0
        if with_ids and self.shared.chance(0.3):
            worst = self.shared.pick(MAX_TOKENS * self.ranks, max(1, *self.reached.sum(0).tolist()))
        self.begin("dispatch", change=self.change, ids=with_ids, alignment=alignment, worst=worst)
        self.size = worst or self.came
        rows, scales = self.draw_payload()
        weights = self.shared.weights(*self.ids.shape)
        x = self.place_payload(rows, scales)
        routing = [self.place(self.mine(t)) if with_ids else None for t in (self.ids, weights)]
        options = self.stream_options()
        self.meet()
        got, got_ids, got_weights, counts, self.handle, event = self.buffer.dispatch(
            x,
            **layout,
            topk_idx=routing[0],
            topk_weights=routing[1],
            expert_alignment=alignment,
            num_worst_tokens=worst,
            config=self.config(),
            **options,
        )
        self.wait(event, options["async_finish"])
        self.take_rows(got, rows, scales)
        want = reference.expert_counts(self.layout_ids, self.experts).view(self.ranks, -1)
        aligned = reference.round_up(want[self.rank], alignment).tolist()
        self.equal("counts", counts, [] if worst else aligned)
        if with_ids:
            self.check_routing(got_ids, got_weights, weights)
        else:
            self.equal("routing", (got_ids, got_weights), (None, None))
        # DeepEP's handle holds `is_token_in_rank` itself, so that one must stay as it is.
        sizes = layout["num_tokens_per_rank"], layout["num_tokens_per_expert"]
        self.spoil(x, *routing, *sizes, got, got_ids, got_weights)

    def check_routing(self, got_ids, got_weights, weights):
        ids = reference.local_ids(self.ids[self.coming], self.local, self.rank)
        self.same(
            "ids", got_ids, torch.cat([ids, torch.full((self.size - self.came, self.topk), -1)])
        )
        self.equal("shape of the weights", got_weights.shape, (self.size, self.topk))
        self.same("weights", got_weights[: self.came], weights[self.coming] * (ids >= 0))

    def take_rows(self, got, rows, scales):
        """Checks what came, and runs this rank's experts on it."""
        if scales is not None:
            got, got_scales = got
            self.same("scales", got_scales[: self.came], torch.cat(scales)[self.coming])
        self.equal("rows", len(got), self.size)
        self.same("x", got[: self.came], torch.cat(rows)[self.coming])
        self.sent = rows[self.rank]
        # This copy also waits for the device. In DeepEP, a dispatch with `num_worst_tokens` that is
        # still running would give its counts to the next dispatch.
        number = torch.tensor(self.rank).to(self.device)
        self.outputs = reference.run_experts(got, number)
        self.outputs[self.came :] = torch.nan

    def dispatch_again(self):
        """As a backward pass does: other rows, perhaps of another width, by the same handle."""
        self.begin("dispatch by handle")
        rows, scales = self.draw_payload()
        x, options = self.place_payload(rows, scales), self.stream_options()
        self.meet()
        got, *others, event = self.shared.choice(self.buffers.prefill).dispatch(
            x, handle=self.handle, config=self.config(), **options
        )
        self.wait(event, options["async_finish"])
        self.equal("other results", others, [None] * 4)
        self.take_rows(got, rows, scales)
        self.spoil(x, got)

    def combine(self):
        buffer = (
            self.buffer if self.shared.chance(0.8) else self.shared.choice(self.buffers.prefill)
        )
        hidden = self.shared.pick(*[self.sent.shape[1]] * 3, 32)
        weighted = self.shared.chance(0.4)
        biases = self.own.biases(len(self.sent), hidden)
        self.begin("combine", same_buffer=buffer is self.buffer, hidden=hidden, biases=len(biases))
        y = self.place(self.outputs[:, :hidden])
        weights = self.place(y[:, : self.topk].float()) if weighted else None
        bias, options = self.place_bias(biases), self.stream_options()
        self.meet()
        out, out_weights, event = buffer.combine(
            y, self.handle, topk_weights=weights, bias=bias, config=self.config(), **options
        )
        self.wait(event, options["async_finish"])
        outputs = reference.run_experts(self.sent[:, None, :hidden], torch.arange(self.ranks))
        used = self.mine(self.reached)
        self.sum("x", out, reference.terms_of(outputs, used, biases))
        if weighted:
            terms = reference.terms_of(outputs[..., : self.topk], used)
            self.sum("weights", out_weights, terms, torch.float32)
        else:
            self.equal("weights", out_weights, None)
        self.spoil(y, weights, bias, out)
