"""The two halves of a shuffle's tasks: dealing records out to piles, and gathering them again."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from h5_tfds.hdf5.array import as_bytes, side_by_side
from h5_tfds.hdf5.reading import Session
from h5_tfds.prepare import piles
from h5_tfds.prepare.permutation import Permutation
from h5_tfds.prepare.piles import LABEL, Pieces, Slot
from h5_tfds.prepare.tasks import Batch, Piles, Run
from h5_tfds.records.wire import LARGE_RECORD, Records

BUCKET_BYTES = 16 << 20
HELD_BYTES = 64 << 20  # By a task before it spills them.


class Buckets(NamedTuple):
    """Equal parts of a split's positions."""

    examples: int
    total: int

    def of(self, positions: np.ndarray) -> np.ndarray:
        return ((positions + 1) * self.total - 1) // self.examples

    def positions(self, span: range) -> range:
        return range(*(edge * self.examples // self.total for edge in (span.start, span.stop)))


@dataclasses.dataclass(frozen=True)
class Spill:
    """Deals records out to piles, which follow one another and have slots of one width."""

    name: str
    buckets: Buckets
    piles: Piles
    permutation: Permutation | None  # None: the numbers are positions already.

    def write(self, batches: Iterator[Batch], run: Run) -> None:
        run.receipt |= {"piles": {pile: {} for pile in self.piles}, "count": 0}
        slots = [Slot([], []) for span in self.piles.values() for _ in span]
        held = 0
        for some in _bundled(batches):
            self._deal(some, slots, run.session)
            run.receipt["count"] += sum(len(numbers) for numbers, _ in some)
            held += sum(len(records.data) for _, records in some)
            some.clear()
            if held >= HELD_BYTES:
                self._flush(slots, run)
                held = 0
        if held:
            self._flush(slots, run)

    def _deal(self, batches: list[Batch], slots: list[Slot], session: Session) -> None:
        parts = [records for _, records in batches]
        numbers = np.concatenate([own for own, _ in batches])
        sizes = np.concatenate([part.sizes for part in parts])
        first = next(iter(self.piles.values()))
        positions = self.permutation(numbers) if self.permutation else numbers
        homes = ((self.buckets.of(positions) - first.start) // first.step).astype(np.uint16)
        order, counts = np.argsort(homes, kind="stable"), np.bincount(homes)
        used = np.flatnonzero(counts)
        counts = counts[used]

        def by_home(data: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
            return zip(used.tolist(), side_by_side(data, sizes.tolist()))

        labels = np.empty(len(order), LABEL)
        labels["position"], labels["size"] = positions, sizes
        for home, own in by_home(as_bytes(labels.take(order)), counts * LABEL.itemsize):
            slots[home].labels.append(own)
        if sizes.sum() >= LARGE_RECORD * len(order):  # Written from where they lie.
            each = (own for part in parts for own in side_by_side(part.data, part.sizes.tolist()))
            dealt: Iterator[tuple[int, np.ndarray]] = zip(homes.tolist(), each)
        else:
            places = np.empty_like(order)
            places[order] = np.arange(len(order))
            moved = Records.placed(parts, places, session)
            dealt = by_home(moved.data, np.add.reduceat(moved.sizes, counts.cumsum() - counts))
        for home, own in dealt:
            slots[home].records.append(own)

    def _flush(self, slots: list[Slot], run: Run) -> None:
        rest = iter(slots)
        own = {pile: list(itertools.islice(rest, len(span))) for pile, span in self.piles.items()}

        def write(pile: str) -> None:
            files = run.receipt["piles"][pile]
            name = f"{self.name}.{self.piles[pile].start}.{len(files)}"
            with run.staging.writing(f"spill/{name}") as path:
                files[name] = piles.write(path, own[pile])

        run.session.each(write, list(own), run.depth(HELD_BYTES / len(own)) + 1)
        slots[:] = (Slot([], []) for _ in slots)


def _bundled(batches: Iterator[Batch]) -> Iterator[list[Batch]]:
    """With enough examples, or bytes, to be worth the calls that deal them out."""
    some, count, size = [], 0, 0
    for numbers, records in batches:
        if len(numbers):
            some.append((numbers, records))
        count, size = count + len(numbers), size + len(records.data)
        if count >= 8192 or 4 * size >= HELD_BYTES:
            yield some
            some, count, size = [], 0, 0
    if some:
        yield some


@dataclasses.dataclass(frozen=True)
class Gather:
    """The records of some buckets, from the piles that hold them."""

    buckets: Buckets
    piles: Piles
    wanted: range
    ordered: bool

    def __len__(self) -> int:
        return len(self.buckets.positions(self.wanted))

    def batches(self, run: Run) -> Iterator[Batch]:
        def read(job: tuple[Pieces, range]) -> Batch:
            batch = job[0].read(job[1].start, run.session)
            return _in_order(*batch, job[1], run.session) if self.ordered else batch

        done = 0
        for batch in run.session.ahead(read, self._jobs(run), min(1, run.depth(BUCKET_BYTES))):
            yield batch
            run.progress(len(batch[0]))
            done += len(batch[0])
        run.progress(len(self) - done)

    def _jobs(self, run: Run) -> Iterator[tuple[Pieces, range]]:
        """What is read at once, and the positions of its slot."""
        for pile, span in self.piles.items():
            own = [i for i, start in enumerate(span) if start in self.wanted]
            found = Pieces.of(run.staging.pile(pile), range(own[0], own[-1] + 1), run.session)
            for start, pieces in zip(span[own[0] :], found):
                positions = self.buckets.positions(range(start, min(start + span.step, span.stop)))
                for part in [pieces] if self.ordered else pieces.cut(BUCKET_BYTES):
                    yield part, positions


def _in_order(numbers: np.ndarray, records: Records, positions: range, session: Session) -> Batch:
    if len(numbers) == len(positions):
        kept, places = np.arange(positions.start, positions.stop), numbers - positions.start
    else:  # A hook has dropped examples.
        kept, places = np.unique(numbers, return_inverse=True)
    return kept, Records.placed([records], places, session)
