"""Where a seed puts each example of a split."""

import dataclasses
import functools
import math

import numpy as np
import xxhash

from h5_tfds.examples.digest import mix

_ROUNDS = 6


@dataclasses.dataclass(frozen=True)
class Permutation:
    """A Feistel network over 0..count-1: any part of it is known without the rest."""

    count: int
    seed: str

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        half = max(4, math.ceil((self.count - 1).bit_length() / 2))
        left, right = numbers >> half, numbers & (1 << half) - 1
        for table in _round_tables(self.seed, half):
            left ^= table.take(right, mode="wrap")
            left, right = right, left
        result = left << half | right
        if len(outside := np.flatnonzero(result >= self.count)):
            result[outside] = self(result[outside])
        return result


@functools.lru_cache(maxsize=4)
def _round_tables(seed: str, half: int) -> np.ndarray:
    """What each round makes of each half of a number. A trillion examples take 48 MB."""
    keys = [[xxhash.xxh3_64_intdigest(seed.encode(), n)] for n in range(_ROUNDS)]
    mixed = mix(np.arange(1 << half, dtype=np.uint64) ^ np.array(keys, np.uint64))
    return (mixed >> np.uint64(64 - half)).astype(np.int64)
