"""Files of traces. Each is appended when its sequence ends, so a run cut short keeps them."""

import lzma
import pickle
from typing import NamedTuple

KINDS = ("prefill", "decode", "elastic")


class Sequence(NamedTuple):
    """All that decides the calls, for a given number of ranks."""

    seed: int
    kinds: tuple[str, ...] = KINDS

    @property
    def variant(self):
        """Even and odd seeds have their own buffers."""
        return self.seed % 2 == 1


def append(path, sequence, by_rank):
    with path.open("ab") as file:
        pickle.dump((sequence, lzma.compress(pickle.dumps(by_rank), preset=1)), file)


def load(paths):
    """Returns every rank's trace for each sequence in the files."""
    found = {}
    for path in paths:
        with path.open("rb") as file:
            while file.peek(1):
                try:
                    sequence, packed = pickle.load(file)
                except (EOFError, pickle.UnpicklingError):
                    break  # The run was killed while it wrote this one.
                found[sequence] = pickle.loads(lzma.decompress(packed))
    return found
