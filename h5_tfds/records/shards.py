"""Reading prepared shards by example number, as a plan reads HDF5 files."""

import dataclasses
import functools
import os
from collections.abc import Collection
from typing import Any

import h5py
import numpy as np

from h5_tfds import locations
from h5_tfds.errors import Error
from h5_tfds.examples.layout import Layout, Rows, positions
from h5_tfds.examples.options import Name
from h5_tfds.examples.plan import Piece, Plan, pieces
from h5_tfds.examples.schema import Block, Schema
from h5_tfds.examples.values import Stored
from h5_tfds.hdf5 import types
from h5_tfds.hdf5.array import Contiguous
from h5_tfds.hdf5.reading import Reading, Session
from h5_tfds.hdf5.selection import Pick
from h5_tfds.hdf5.source import Source
from h5_tfds.records import codec, manifest
from h5_tfds.records.wire import Records

_UINT8 = np.dtype(np.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class Shards:
    """The shards of all splits, end to end."""

    folder: str
    fields: Schema  # As they were encoded.
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    layout: Layout
    file_format: str
    kept: Schema | None = None
    may_drop = False

    @classmethod
    def of(cls, folder: str, stored: manifest.Manifest, file_format: str) -> "Shards":
        names = [
            n for split in stored.shard_lengths for n in stored.shard_names(split, file_format)
        ]
        sizes = [stored.files[name]["size"] for name in names]
        counts = [count for lengths in stored.shard_lengths.values() for count in lengths]
        layout = Layout.of([(n, size / max(1, n), 1, 0) for n, size in zip(counts, sizes)])
        return cls(folder, stored.schema, tuple(names), tuple(sizes), layout, file_format)

    @property
    def schema(self) -> Schema:
        return self.kept or self.fields

    @property
    def remote(self) -> bool:
        return locations.is_remote(self.folder)

    def only(self, names: Collection[Name]) -> "Shards":
        return dataclasses.replace(self, kept=tuple(f for f in self.fields if f.name in names))

    def read(self, rows: Rows, session: Session) -> Block:
        """Only for schemas that `codec.decodable` accepts."""
        names = [field.name for field in self.schema]
        columns = codec.decode(self.fields, self.records(rows, session), names, session)
        return Block(rows, {name: columns[name] for name in names})

    def records(self, rows: Rows, session: Session) -> Records:
        found = list(pieces(self.layout, rows))
        size = codec.record_size(self.fields) if self.file_format == "tfrecord" else None
        if size:
            matrix = session.empty((len(rows), size), _UINT8)
            session.each(lambda piece: self._fill(piece, matrix, session), found)
            records = Records(matrix.reshape(-1), np.full(len(rows), size))
        else:
            parts: dict[int, Records] = {}
            session.each(
                lambda i: parts.update({i: self._varying(*found[i][:2], session)}),
                range(len(found)),
            )
            ordered = [parts[i] for i in range(len(found))]
            if isinstance(rows, np.ndarray):
                places = np.concatenate([np.arange(len(rows))[at] for *_, at in found])
                records = Records.placed(ordered, places, session)
            else:
                records = Records.joined(ordered, session)
        if self.file_format == "tfrecord" and not records.is_intact():
            raise self._damaged(" or ".join(self.names[run] for run, *_ in found[:4]))
        return records

    def _damaged(self, name: str) -> Error:
        return Error(
            f"{locations.public(self.folder)}/{name} is corrupt or truncated. "
            "`h5-tfds catalog verify` names every damaged shard."
        )

    def _source(self, run: int) -> Source:
        source = Source.at(f"{self.folder}/{self.names[run]}")
        if source.size != self.sizes[run]:
            raise self._damaged(self.names[run])
        return source

    def _fill(self, piece: Piece, matrix: np.ndarray, session: Session) -> None:
        run, inside, at = piece
        shape = (int(self.layout.counts[run]), matrix.shape[1])
        with Reading(session) as reading:
            _as_array(self._source(run), shape, _UINT8).fill(reading, 0, inside, matrix, at)

    def _varying(self, run: int, rows: Pick, session: Session) -> Records:
        source, numbers = self._source(run), positions(rows)
        if self.file_format == "array_record":
            try:
                return Records.framing(_array_record(source, os.getpid()).read(numbers.tolist()))
            except RuntimeError:
                raise self._damaged(self.names[run]) from None
        index = Source.at(f"{self.folder}/{manifest.index_name(self.names[run])}")
        edges = _as_array(index, (int(self.layout.counts[run]) + 1,), np.dtype(np.int64))
        with Reading(session) as reading:
            starts, stops = (edges.read(reading, 0, numbers + after) for after in (0, 1))
            if not ((starts >= 0) & (starts + 16 <= stops) & (stops <= source.size)).all():
                raise self._damaged(manifest.index_name(self.names[run]))
            data = session.empty((int((stops - starts).sum()),), _UINT8)
            breaks = np.flatnonzero(starts[1:] != stops[:-1])
            spans = zip(
                starts[np.append(0, breaks + 1)].tolist(), stops[np.append(breaks, -1)].tolist()
            )
            shard = _as_array(source, (source.size,), _UINT8).array
            shard.fill_spans(reading, shard.whole, 0, list(spans), data)
        return Records(data, stops - starts)


def _as_array(source: Source, shape: tuple[int, ...], dtype: np.dtype) -> Stored:
    """A file of fixed-size rows is laid out as a contiguous dataset is."""
    stored = _type(dtype)
    return Stored(Contiguous(source, b"", shape, stored), stored.leaves[0])


@functools.cache
def _type(dtype: np.dtype) -> types.StoredType:
    return types.describe(h5py.h5t.py_create(dtype))


@functools.lru_cache(maxsize=64)
def _array_record(source: Source, process: int) -> Any:
    """Opening one reads its whole index, so readers are kept, though never across a fork."""
    from array_record.python.array_record_module import ArrayRecordReader

    if source.remote and not source.url.startswith("gs://"):
        raise Error(f"{source.name}: ArrayRecord is read from a disk or gs://. Use TFRecord here.")
    return ArrayRecordReader(source.url, "readahead_buffer_size:0,max_parallelism:0")


Examples = Plan | Shards


def gives_columns(examples: Examples) -> bool:
    """Whether its blocks are the tensors that users get, with no need for TFDS's decoder."""
    if isinstance(examples, Shards):
        return codec.decodable(examples.fields)
    return all(field.plain for field in examples.schema)


def read_records(examples: Examples, rows: Rows, session: Session) -> tuple[Rows, Records]:
    """The examples that remain of `rows`, and their records."""
    if isinstance(examples, Shards):
        return rows, examples.records(rows, session)
    block = examples.read(rows, session)
    return block.rows, codec.encode(examples.schema, block, session)
