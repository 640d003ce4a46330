"""Checks that wait for the end of a sequence, so that a rank that fails one stays in step.

Each check also leaves an entry in a trace, in a form that does not depend on the order of the rows.
Two modules that ran the same sequence must leave the same entries, within rounding.
"""

import functools
import zlib

import torch

# A sum may be rounded to BF16 twice: each rank's part, and then the total.
ROUNDING = 2 * 2**-8
TRACED_COLUMNS = 16


def as_bytes(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8)


def keep(tensor):
    """A copy, so that the flow may go on to overwrite the tensor, as servers do."""
    return tensor.clone()


class Order:
    """Finds the expected rows among those that came, which DeepEP gives in order of arrival.

    `places` has the row that each would take if they came in order. Rows may change places only
    with others of the same number in `runs`; without `runs` they may not.
    """

    def __init__(self, got, want, places, runs=None):
        self._got, self._want, self._places, self._runs = keep(got), want, places, runs

    @functools.cached_property
    def rows(self):
        if self._runs is None or not len(self._places):
            return self._places
        rows = torch.empty_like(self._places)
        rows[self._sorted(self._want)] = self._places[self._sorted(self._got, self._places)]
        return rows

    def _sorted(self, rows, chosen=slice(None)):
        keys = as_bytes(rows).view(len(rows), -1)[chosen, :8].contiguous().view(torch.int64)[:, 0]
        order = keys.argsort(stable=True)
        return order[self._runs[order].argsort(stable=True)]


class Record:
    def __init__(self):
        self._checks = []

    def equal(self, name, got, want):
        """For what is on the host: shapes, strides, lists and None."""
        self._checks.append((name, functools.partial(_equal, got, want)))

    def same(self, name, got, want, order=None):
        """The tensor has the same type and bits; with `order`, the rows that it finds do."""
        self._checks.append((name, functools.partial(_same, keep(got), want, order)))

    def sum(self, name, got, terms, dtype=torch.bfloat16):
        self.equal(f"type of {name}", got.dtype, dtype)
        self._checks.append((name, functools.partial(_sum, keep(got), terms)))

    def near(self, name, got, want, order):
        """The FP32 values in the rows that `order` finds are right but for the last bit."""
        self._checks.append((name, functools.partial(_near, keep(got), want, order)))

    def check(self):
        """Returns the trace, and a sentence for each check that fails."""
        trace, failures = [], []
        for name, check in self._checks:
            try:
                trace.append((name, check()))
            except (AssertionError, IndexError) as error:
                failures.append(f"{name}: {error}")
                trace.append((name, None))
        return trace, failures


def _equal(got, want):
    assert got == want, f"it is {got}, not {want}"
    return repr(got)


def _same(got, want, order):
    got = got.cpu() if order is None else got.cpu()[order.rows]
    _equal((got.dtype, got.shape), (want.dtype, want.shape))
    bits, wanted = as_bytes(got), as_bytes(want)
    assert torch.equal(bits, wanted), f"{int((bits != wanted).sum())} of {len(bits)} bytes differ"
    return zlib.crc32(bits.numpy())


def _near(got, want, order):
    _equal(got.dtype, want.dtype)
    return _within(got.cpu()[order.rows], want, want.abs() * 2**-23)


def _sum(got, terms):
    return _within(got.cpu().float(), terms.sum(1), terms.abs().sum(1) * ROUNDING)


def _within(got, want, room):
    _equal(got.shape, want.shape)
    wrong = ~((got - want).abs() <= room).all(1)
    assert not wrong.any(), f"rows {wrong.nonzero()[:, 0].tolist()} are wrong"
    columns = slice(None, None, max(1, got.shape[1] // TRACED_COLUMNS))
    return got[:, columns].numpy().copy(), room[:, columns].numpy().copy()


def differences(trace, other):
    """The names of the entries in which two traces of one sequence differ."""
    if [name for name, _ in trace] != [name for name, _ in other]:
        return ["the calls themselves"]
    return [name for (name, a), (_, b) in zip(trace, other, strict=True) if not _agree(a, b)]


def _agree(a, b):
    if isinstance(a, tuple) and isinstance(b, tuple):
        return a[0].shape == b[0].shape and bool((abs(a[0] - b[0]) <= 2 * a[1]).all())
    return a is not None and type(a) is type(b) and a == b
