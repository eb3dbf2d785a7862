"""The passes that put a split in one global permutation, in bounded memory.

The first spills records by buckets of their new positions; the last gathers each bucket and orders
it. With very many buckets, a pass between them refines coarse slots, so that reads stay large.
"""

import math
from typing import NamedTuple

from h5_tfds.hdf5.array import cut
from h5_tfds.prepare import spill
from h5_tfds.prepare.permutation import Permutation
from h5_tfds.prepare.spill import Buckets, Gather, Spill
from h5_tfds.prepare.tasks import Piles


class Medium(NamedTuple):
    slots: int  # The most for one task to spill into. The more there are, the smaller each read.
    piles: int  # Of a split. Each makes room for the shards as soon as it has been read.


DISK, STORE = Medium(slots=2048, piles=8), Medium(slots=512, piles=1)


class Shuffle(NamedTuple):
    spills: list[Spill]  # One for each part of the source.
    refinements: list[tuple[Gather, Spill]]
    gathers: list[Gather]  # One for each shard.

    @classmethod
    def of(
        cls, split: str, seed: int, count: int, size: int, shards: int, medium: Medium
    ) -> "Shuffle":
        """For `count` examples of `size` bytes in all."""
        each = min(math.ceil(size / shards / spill.BUCKET_BYTES), count // shards)
        buckets = Buckets(count, shards * each)
        every = range(buckets.total)
        width = 1 if len(every) <= medium.slots else math.isqrt(len(every))

        def stacked(kind: str, step: int, slot: int) -> list[tuple[str, range]]:
            return [
                (f"{split}.{kind}.{i}", part[::slot]) for i, part in enumerate(cut(every, step))
            ]

        def gather(found: list[tuple[str, range]], wanted: range, ordered: bool) -> Gather:
            step = found[0][1].stop
            own: Piles = dict(found[wanted.start // step : wanted[-1] // step + 1])
            return Gather(buckets, own, wanted, ordered)

        first = last = stacked("pile", width * math.ceil(len(every) / width / medium.piles), width)
        permutation, dealt = Permutation(count, f"{seed} {split}"), dict(first)
        refinements = []
        if width > 1:
            last = stacked("refined", width, 1)
            refinements = [
                (gather(first, span, False), Spill(name, buckets, {name: span}, None))
                for name, span in last
            ]
        return cls(
            [Spill(f"{split}.spill.{i}", buckets, dealt, permutation) for i in range(shards)],
            refinements,
            [gather(last, part, True) for part in cut(every, each)],
        )
