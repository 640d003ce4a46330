"""Random choices and inputs. Any rank can work out every rank's, so no check communicates."""

import random

import torch

FP8 = torch.float8_e4m3fn


class Draws(random.Random):
    def chance(self, probability=0.5):
        return self.random() < probability

    def pick(self, *choices):
        return self.choice(choices)

    def uniform_tensor(self, *shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(self.getrandbits(60)))

    def token_counts(self, ranks, most):
        """Some ranks are empty and some are full. Rarely, all are."""
        if self.chance(0.08):
            return [self.pick(0, most)] * ranks
        return [self.pick(0, 1, most, *self.choices(range(most + 1), k=4)) for _ in range(ranks)]

    def rows(self, tokens, hidden):
        """No two rows are alike, and their sizes differ enough to give other FP8 scales."""
        sizes = torch.exp2(self.uniform_tensor(tokens, 1) * 6 - 3)
        return ((self.uniform_tensor(tokens, hidden) * 2 - 1) * sizes).bfloat16()

    def payload(self, counts, hidden, scale_words=0, scale_type=torch.float32):
        """Each rank's BF16 rows, and no scales; or with `scale_words`, FP8 rows and scales."""
        rows = self.rows(sum(counts), hidden)
        if not scale_words:
            return rows.split(counts), None
        scales = (self.uniform_tensor(sum(counts), scale_words) + 0.5).view(scale_type)
        return rows.to(FP8).split(counts), scales.split(counts)

    def routing(self, counts, experts, topk):
        """Each rank's ids. A token names no expert twice, and some slots and tokens name none."""
        liking = self.uniform_tensor(experts) * self.pick(0, 0, 1, 1000)
        ids = (self.uniform_tensor(sum(counts), experts) + liking).topk(topk).indices
        return (self.masked(ids) if self.chance() else ids).split(counts)

    def weights(self, tokens, topk):
        return self.uniform_tensor(tokens, topk) + 0.25

    def masked(self, ids):
        slots = self.uniform_tensor(*ids.shape) < self.pick(0, 0.1, 0.5)
        tokens = self.uniform_tensor(len(ids), 1) < self.pick(0, 0.3)
        return ids.masked_fill(slots | tokens, -1)

    def biases(self, tokens, hidden):
        return [self.rows(tokens, hidden) for _ in range(self.pick(0, 0, 1, 2))]
