"""The files in which records wait between the passes of a shuffle.

A file starts with the offset of each slot, which is a bucket of positions or several. A slot holds
its examples' positions, their sizes, and their records.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from h5_tfds import locations
from h5_tfds.hdf5.array import side_by_side
from h5_tfds.hdf5.reading import Session
from h5_tfds.hdf5.source import Source, open_bytes
from h5_tfds.prepare.permutation import Permutation
from h5_tfds.prepare.tasks import Batch, Piles, Run
from h5_tfds.records.wire import Records

BUCKET_BYTES = 16 << 20
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")  # For one call to write.
_LARGE_RECORD = 4096  # Bytes. Such records are written from where they lie, not copied in order.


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
        files = run.receipt["piles"] = {pile: {} for pile in self.piles}
        numbers = itertools.count()
        for held in _gathered(batches, 4 * BUCKET_BYTES):
            slots = self._slots(held, run.session)
            for pile, span in self.piles.items():
                name = f"{self.name}.{next(numbers)}"
                with run.staging.writing(f"spill/{name}") as path:
                    files[pile][name] = _write(path, slots[: len(span)])
                del slots[: len(span)]

    def _slots(self, held: list[Batch], session: Session) -> list[list[Any]]:
        """Empties `held` into the buffers of each slot."""
        first, count = next(iter(self.piles.values())), sum(map(len, self.piles.values()))
        positions = np.concatenate([numbers for numbers, _ in held])
        sizes = np.concatenate([records.sizes for _, records in held])
        positions = self.permutation(positions) if self.permutation else positions
        places = ((self.buckets.of(positions) - first.start) // first.step).astype(np.uint16)
        order = np.argsort(places, kind="stable")
        edges = np.bincount(places, minlength=count).cumsum()[:-1]
        tables = (np.split(table[order], edges) for table in (positions, sizes))
        slots = [[table.view(np.uint8) for table in own] for own in zip(*tables)]
        while held:
            records = held.pop(0)[1]
            own, places = np.split(places, [len(records.sizes)])
            for place, view in _by_place(records, own, session):
                slots[place].append(view)
        return slots


def _gathered(batches: Iterator[Batch], least_bytes: int) -> Iterator[list[Batch]]:
    held, size = [], 0
    for batch in batches:
        if len(batch[0]):
            held.append(batch)
        if (size := size + len(batch[1].data)) >= least_bytes:
            yield held
            held, size = [], 0
    if held:
        yield held


def _by_place(records: Records, places: np.ndarray, session: Session) -> Iterator[tuple[int, Any]]:
    if len(records.data) >= _LARGE_RECORD * len(places):
        return zip(places.tolist(), records.views())
    data = Records.merged([records], np.argsort(places, kind="stable"), session).data
    sizes = np.bincount(places, records.sizes).astype(np.int64)
    return enumerate(side_by_side(data.data, sizes.tolist()))


def _write(path: str, slots: list[list[Any]]) -> int:
    """Many buffers in each call: small writes fill the page cache at half the speed."""
    extents = [(sum(map(len, slot)), len(slot[0]) // 8) for slot in slots]  # Bytes and records.
    directory = np.cumsum([(16 * (len(slots) + 1), 0), *extents], axis=0)
    buffers = [directory.tobytes(), *itertools.chain.from_iterable(slots)]
    with open(path, "wb") as file:
        for start in range(0, len(buffers), _MOST_BUFFERS):
            some = buffers[start : start + _MOST_BUFFERS]
            if (done := os.writev(file.fileno(), some)) < sum(map(len, some)):
                file.write(b"".join(some)[done:])
                file.flush()
    return int(directory[-1, 0])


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
        depth = run.depth(BUCKET_BYTES / 8) if locations.is_remote(run.staging.home) else 0
        for pile, span in self.piles.items():
            files, source = run.staging.pile(pile), functools.cache(Source.at)
            for slot, start in enumerate(span):
                if start not in self.wanted:
                    continue

                def piece(url: str, slot: int = slot, source: Any = source) -> Batch:
                    return _piece(source(url), slot, run.session)

                parts = run.session.ahead(piece, files, depth)
                yield from _in_order(list(parts), run.session) if self.ordered else parts
                own = range(start, min(start + span.step, span.stop))
                run.progress(len(self.buckets.positions(own)))


def _in_order(parts: list[Batch], session: Session) -> list[Batch]:
    if not parts:
        return []
    numbers = np.concatenate([own for own, _ in parts])
    order = np.argsort(numbers)
    return [(numbers[order], Records.merged([own for _, own in parts], order, session))]


def _piece(source: Source, slot: int, session: Session) -> Batch:
    file, directory = open_bytes(source), np.empty(4, np.int64)
    try:
        file.read_into(directory.view(np.uint8), 16 * slot)
        start, first, stop, last = directory.tolist()
        file.read_into(data := session.empty((stop - start,), np.dtype(np.uint8)), start)
    finally:
        file.close()
    numbers, sizes = data[: 16 * (last - first)].view(np.int64).reshape(2, last - first)
    return numbers, Records(data[16 * (last - first) :], sizes)
