"""One global permutation in bounded memory, as passes of independent tasks.

A seed fixes each example's new position. The first pass spills records into files that are
grouped by buckets of positions; the last gathers each bucket from all files and orders it.
With very many buckets a pass between them refines coarse buckets, so that reads stay large.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from h5_tfds import locations
from h5_tfds.examples.digest import mix
from h5_tfds.hdf5.reading import Session
from h5_tfds.hdf5.source import Source, open_bytes
from h5_tfds.prepare.staging import Staging
from h5_tfds.prepare.tasks import Batch, Receipt, Run
from h5_tfds.records import manifest
from h5_tfds.records.wire import Records

BUCKET_BYTES = 16 << 20
MOST_BUCKETS = 512  # In one spill file.


@dataclasses.dataclass(frozen=True)
class Permutation:
    """A Feistel network over 0..count-1: any part of it is known without the rest."""

    count: int
    seed: str

    def __call__(self, numbers: np.ndarray) -> np.ndarray:
        half = np.uint64(max(4, math.ceil((self.count - 1).bit_length() / 2)))
        keys = [np.uint64(xxhash.xxh3_64_intdigest(self.seed.encode(), n)) for n in range(6)]
        result = numbers.astype(np.uint64)
        pending = np.arange(len(result))
        while len(pending):  # What lands outside the range goes through again.
            values = result[pending]
            left, right = values >> half, values & np.uint64((1 << int(half)) - 1)
            for key in keys:
                left, right = right, left ^ mix(right ^ key) >> np.uint64(64) - half
            result[pending] = values = left << half | right
            pending = pending[values >= self.count]
        return result.astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Spill:
    """Writes files that start with each bucket's offset, and then hold each bucket's records."""

    name: str
    span: range  # Of positions, with the width of a bucket as its step.
    permutation: Permutation | None  # None: the numbers are positions already.

    def write(self, batches: Iterator[Batch], run: Run) -> None:
        files = run.receipt["spill"] = {}
        held: list[list[Batch]] = []  # For each batch, its part of each bucket.
        size = 0
        for batch in itertools.chain(batches, [None]):
            if batch and len(batch[0]):
                held.append(self._by_bucket(*batch, run))
                size += len(batch[1].data)
            if held and (not batch or size >= 4 * BUCKET_BYTES):
                name = f"{self.name}.{len(files)}"
                with run.staging.writing(f"spill/{name}") as path, open(path, "wb") as file:
                    files[name] = _write_buckets(list(zip(*held)), file)
                held, size = [], 0

    def _by_bucket(self, numbers: np.ndarray, records: Records, run: Run) -> list[Batch]:
        numbers = self.permutation(numbers) if self.permutation else numbers
        buckets = ((numbers - self.span.start) // self.span.step).astype(np.uint16)
        order = np.argsort(buckets, kind="stable")
        numbers, (data, sizes) = numbers[order], records.take(order, run.session)
        edges = np.append(0, np.bincount(buckets, minlength=len(self.span)).cumsum())
        ends = np.append(0, sizes.cumsum())[edges]
        rows, places = (map(slice, own[:-1].tolist(), own[1:].tolist()) for own in (edges, ends))
        return [(numbers[r], Records(data[p], sizes[r])) for r, p in zip(rows, places)]


def _write_buckets(buckets: list[Any], file: Any) -> int:
    """A bucket is its examples' numbers, then their sizes, then their records."""
    file.seek(16 * (len(buckets) + 1))
    directory = [(file.tell(), 0)]
    for parts in buckets:
        numbers, records = zip(*parts)
        file.writelines([*numbers, *(r.sizes for r in records), *(r.data for r in records)])
        directory.append((file.tell(), directory[-1][1] + sum(map(len, numbers))))
    file.seek(0)
    file.write(np.array(directory, np.int64))
    return directory[-1][0]


def list_spill(staging: Staging, name: str, span: range, receipts: list[Receipt]) -> None:
    """Stores which files hold a span, so that tasks need not each carry the list."""
    files = [name for receipt in receipts for name in receipt["spill"]]
    listing = {"span": [span.start, span.stop, span.step], "files": files}
    staging.put(f"spill/{name}.json", json.dumps(listing).encode())


@dataclasses.dataclass(frozen=True)
class Gather:
    """The records at some positions, from the spill files of the listings that cover them."""

    listings: tuple[str, ...]
    positions: range
    ordered: bool

    def batches(self, run: Run) -> Iterator[Batch]:
        for listing in self.listings:
            found = manifest.read_json(run.staging.url(f"spill/{listing}.json")) or {}
            span = range(*found["span"])
            sources: dict[str, Source] = {}
            for bucket, start in enumerate(span):
                low, high = (
                    max(start, self.positions.start),
                    min(start + span.step, span.stop, self.positions.stop),
                )
                if low >= high:
                    continue

                def piece(
                    name: str, bucket: int = bucket, sources: dict[str, Source] = sources
                ) -> Batch:
                    if name not in sources:
                        sources[name] = Source.at(run.staging.url(f"spill/{name}"))
                    return _piece(sources[name], bucket, run.session)

                depth = run.depth(BUCKET_BYTES / 8) if locations.is_remote(run.staging.home) else 0
                parts = run.session.ahead(piece, found["files"], depth)
                if not self.ordered:
                    yield from parts
                elif held := list(parts):
                    numbers = np.concatenate([own for own, _ in held])
                    records = Records.joined([own for _, own in held], run.session)
                    del held
                    order = np.argsort(numbers)
                    order = order[slice(*numbers[order].searchsorted((low, high)))]
                    yield numbers[order], records.take(order, run.session)
                run.progress(high - low)


def _piece(source: Source, bucket: int, session: Session) -> Batch:
    file, directory = open_bytes(source), np.empty(4, np.int64)
    try:
        file.read_into(directory.view(np.uint8), 16 * bucket)
        start, first, stop, last = directory.tolist()
        file.read_into(data := session.empty((stop - start,), np.dtype(np.uint8)), start)
    finally:
        file.close()
    numbers, sizes = data[: 16 * (last - first)].view(np.int64).reshape(2, last - first)
    return numbers, Records(data[16 * (last - first) :], sizes)
