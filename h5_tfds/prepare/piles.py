"""The files in which records wait between the passes of a shuffle.

A file starts with the offsets of its slots, each of which is a bucket of positions or several. A
slot holds a label for each of its examples, and then their records.
"""

import io
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from h5_tfds import locations
from h5_tfds.errors import StorageError
from h5_tfds.hdf5.array import as_bytes, side_by_side
from h5_tfds.hdf5.reading import Session
from h5_tfds.prepare.tasks import Batch
from h5_tfds.records.wire import Records

LABEL = np.dtype([("position", "<u4"), ("size", "<u4")])  # The slot tells the higher bits.
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")  # For one call to write.


class Slot(NamedTuple):
    """Bytes as arrays: so many memory views would keep the cycle collector walking the heap."""

    labels: list[np.ndarray]
    records: list[np.ndarray]


def write(path: str, slots: list[Slot]) -> int:
    """Many buffers in each call: small writes fill the page cache at half the speed."""
    lists = [views for slot in slots for views in slot]
    offsets = np.cumsum([8 * (len(lists) + 1), *(sum(map(len, views)) for views in lists)])
    buffers: list[Any] = [offsets.tobytes(), *itertools.chain.from_iterable(lists)]
    with open(path, "wb") as file:
        for start in range(0, len(buffers), _MOST_BUFFERS):
            some = buffers[start : start + _MOST_BUFFERS]
            if (done := os.writev(file.fileno(), some)) < sum(map(len, some)):
                file.write(b"".join(some)[done:])
                file.flush()
    return int(offsets[-1])


class Pieces(NamedTuple):
    """What some files hold of one slot."""

    urls: np.ndarray
    offsets: np.ndarray  # For each file: of its labels, of its records, and of their end.

    @classmethod
    def of(cls, urls: list[str], slots: range, session: Session) -> list["Pieces"]:
        offsets = np.empty((len(urls), 2 * len(slots) + 1), np.int64)
        _read_each(
            [(u, 16 * slots.start, as_bytes(row).data) for u, row in zip(urls, offsets)], session
        )
        files = np.array(urls, object)
        return [cls(files, offsets[:, 2 * i : 2 * i + 3]) for i in range(len(slots))]

    def cut(self, size: int) -> list["Pieces"]:
        """In parts of about so many bytes."""
        ends = np.cumsum(self.offsets[:, 2] - self.offsets[:, 0]) // size
        edges = np.flatnonzero(np.diff(ends)) + 1
        return list(map(Pieces, np.split(self.urls, edges), np.split(self.offsets, edges)))

    def read(self, first: int, session: Session) -> Batch:
        """`first` is the slot's first position."""
        filled = self.offsets[:, 2] > self.offsets[:, 0]
        sizes = np.diff(self.offsets[filled]).T.tolist()
        labels, data = (session.empty((sum(own),), np.dtype(np.uint8)) for own in sizes)
        views = map(side_by_side, (labels.data, data.data), sizes)
        _read_each(list(zip(self.urls[filled], self.offsets[filled, 0].tolist(), *views)), session)
        labels = labels.view(LABEL)
        positions = labels["position"] - np.uint32(first % (1 << 32)) + np.int64(first)
        return positions, Records(data, labels["size"].astype(np.int64))


def _read_each(reads: Sequence[tuple[Any, ...]], session: Session) -> None:
    """On a disk, pieces come too fast for threads to share them."""
    remote = bool(reads) and locations.is_remote(reads[0][0])
    session.each(lambda read: _read(*read), reads, None if remote else 1)


def _read(url: str, offset: int, *buffers: memoryview) -> None:
    """In one request. These files never change, so none is spent on checking that."""
    size = sum(map(len, buffers))
    with locations.reaching(url):
        if locations.is_remote(url):
            data = locations.filesystem(url).cat_file(url, start=offset, end=offset + size)
            done = sum(map(io.BytesIO(data).readinto, buffers))
        else:
            descriptor = os.open(url, os.O_RDONLY)
            try:
                if (done := os.preadv(descriptor, buffers, offset)) < size:
                    with open(descriptor, "rb", closefd=False) as file:
                        file.seek(offset)
                        done = sum(map(file.readinto, buffers))
            finally:
                os.close(descriptor)
    if done < size:
        raise StorageError(f"{locations.public(url)} is truncated. Run the build again.")
