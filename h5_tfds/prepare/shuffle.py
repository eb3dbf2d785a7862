"""The passes that put a split in one global permutation, in bounded memory.

The first spills records by buckets of their new positions; the last gathers each bucket and orders
it. Where that would take too many small reads, the first spills into slots of many buckets, and a
pass between them refines each slot.
"""

import math
from typing import NamedTuple

from h5_tfds.hdf5.array import cut
from h5_tfds.prepare import spill
from h5_tfds.prepare.permutation import Permutation
from h5_tfds.prepare.spill import Buckets, Gather, Spill
from h5_tfds.prepare.tasks import Piles


class Medium(NamedTuple):
    """What the data_dir is on."""

    least_read: int  # Bytes, on average. Smaller reads cost more than another pass.
    few_reads: int  # So many are never worth another pass.
    piles: int  # For each split. More of them can be removed sooner, but take more files.


DISK, STORE = Medium(32 << 10, 1 << 16, 8), Medium(128 << 10, 1 << 12, 1)


class Shuffle(NamedTuple):
    spills: list[Spill]  # One for each part of the source.
    refinements: list[tuple[Gather, Spill]]
    gathers: list[Gather]  # One for each shard.

    @classmethod
    def of(
        cls, split: str, seed: int, count: int, size: int, shards: int, medium: Medium
    ) -> "Shuffle":
        """For `count` examples of `size` bytes in all."""
        per_shard = min(math.ceil(size / shards / spill.BUCKET_BYTES), count // shards)
        buckets = Buckets(count, shards * per_shard)
        reads = buckets.total * max(shards, size / spill.HELD_BYTES)
        direct = reads <= max(medium.few_reads, size / medium.least_read)
        per_slot = 1 if direct else math.isqrt(buckets.total)
        per_pile = per_slot * math.ceil(buckets.total / per_slot / medium.piles)
        dealt = _Grouping(f"{split}.pile", buckets, per_pile, per_slot)
        permutation, piles = (
            Permutation(count, f"{seed} {split}"),
            dealt.piles(range(buckets.total)),
        )
        spills = [Spill(f"{split}.spill.{i}", buckets, piles, permutation) for i in range(shards)]
        shard_spans = cut(range(buckets.total), per_shard)
        if per_slot == 1:
            return cls(spills, [], [dealt.gather(span, True) for span in shard_spans])
        refined = _Grouping(f"{split}.refined", buckets, per_slot, 1)
        refinements = [
            (dealt.gather(span, False), Spill(name, buckets, {name: span}, None))
            for name, span in refined.piles(range(buckets.total)).items()
        ]
        return cls(spills, refinements, [refined.gather(span, True) for span in shard_spans])


class _Grouping(NamedTuple):
    """How one pass groups the buckets into piles and slots."""

    name: str
    buckets: Buckets
    per_pile: int
    per_slot: int

    def piles(self, wanted: range) -> Piles:
        """Those that hold any of these buckets."""
        every, size = range(self.buckets.total), self.per_pile
        return {
            f"{self.name}.{i}": every[i * size : (i + 1) * size : self.per_slot]
            for i in range(wanted.start // size, wanted[-1] // size + 1)
        }

    def gather(self, wanted: range, ordered: bool) -> Gather:
        return Gather(self.buckets, self.piles(wanted), wanted, ordered)
