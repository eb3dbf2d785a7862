"""The unit of a build: read some records, write them out, leave a receipt.

A task writes the same bytes whenever and wherever it runs, so retries and duplicates are harmless.
"""

import collections
import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import numpy as np
import xxhash

from h5_tfds.errors import StorageError
from h5_tfds.examples import digest
from h5_tfds.examples.layout import positions
from h5_tfds.examples.plan import Plan
from h5_tfds.hdf5.reading import Session
from h5_tfds.prepare import statistics
from h5_tfds.prepare.staging import Staging
from h5_tfds.records import codec, manifest
from h5_tfds.records.wire import Records

ENCODED_BYTES = 4 << 20  # At a time: records are passed over again while they are in cache.

Receipt = dict[str, Any]
Piles = dict[str, range]  # Sets of spill files, each with its buckets; the step is a slot's width.
Batch = tuple[np.ndarray, Records]  # The number of each example, and its record.


@dataclasses.dataclass
class Run:
    """What one execution of a task has at hand."""

    staging: Staging
    session: Session
    tasks: int  # How many run at once, and so share the session.
    progress: Callable[[int], Any] = lambda count: None
    receipt: Receipt = dataclasses.field(default_factory=dict)

    def depth(self, block_bytes: float) -> int:
        """How many blocks to make in advance. None, if other tasks keep all threads busy."""
        busy = 1 < self.tasks >= self.session.threads
        return 0 if busy else self.session.depth(block_bytes) // self.tasks


class Input(Protocol):
    @property
    def piles(self) -> Piles: ...

    def __len__(self) -> int: ...

    def batches(self, run: Run) -> Iterator[Batch]: ...


class Output(Protocol):
    def write(self, batches: Iterator[Batch], run: Run) -> None: ...


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    input: Input
    output: Output
    remote: bool
    footprint: int  # About how much memory it needs.

    def __call__(self, run: Run) -> None:
        self.output.write(self.input.batches(run), run)
        run.staging.put(f"receipts/{self.name}", json.dumps(run.receipt).encode())


@dataclasses.dataclass(frozen=True)
class Rows:
    """Consecutive examples of a split, from the HDF5 files."""

    plan: Plan
    first: int
    total: int
    piles: ClassVar[Piles] = {}

    def __len__(self) -> int:
        return len(self.plan)

    def batches(self, run: Run) -> Iterator[Batch]:
        plan, session = self.plan, run.session

        def encoded(rows: range) -> tuple[Any, ...]:
            block = plan.read_stored(rows, session)
            digests = digest.of_block(plan, block)
            block = plan.staged(block)
            summary = statistics.of_block(plan.schema, block, self.total)
            if not self.first and not rows.start:
                run.receipt["previews"] = statistics.previews(plan.schema, block)
            records = codec.encode(plan.schema, block, session)
            return len(rows), positions(block.rows) + self.first, records, digests, summary

        # Blocks are cut by what they hold alone, never by the threads at hand.
        weight = float(plan.layout.weights.mean())
        size = plan.layout.block_bytes(
            math.ceil(ENCODED_BYTES * weight / (weight + codec.overhead(plan.schema)))
        )
        blocks = plan.layout.blocks(range(len(plan)), size)
        digests: digest.Digests = collections.Counter()
        summary: statistics.Summary = {}
        for count, numbers, records, own, part in session.ahead(
            encoded, blocks, run.depth(2 * size)
        ):
            digests.update(own)
            summary = statistics.merge([summary, part], plan.schema)
            yield numbers, records
            run.progress(count)
        run.receipt |= {"digests": digests, "statistics": summary}


@dataclasses.dataclass(frozen=True)
class Shard:
    names: dict[str, str]  # By file format.
    indexed: bool  # Its records vary in size, so random access needs to know where they lie.

    def write(self, batches: Iterator[Batch], run: Run) -> None:
        files = run.receipt["files"] = {}
        count, sizes = 0, [np.zeros(1, np.int64)]
        with contextlib.ExitStack() as stack:
            writers = []
            for file_format, name in self.names.items():
                path = stack.enter_context(run.staging.writing(f"dataset/{name}"))
                files[name] = {}
                writers.append(stack.enter_context(_WRITERS[file_format](path, files[name])))
            for _, records in batches:
                for write in writers:
                    write(records)
                count += len(records.sizes)
                sizes += [records.sizes] * self.indexed
        if self.indexed and "tfrecord" in self.names:
            name, edges = (
                manifest.index_name(self.names["tfrecord"]),
                np.concatenate(sizes).cumsum(),
            )
            run.staging.put(f"dataset/{name}", edges.tobytes())
            files[name] = checksum([edges.tobytes()])
        run.receipt["count"] = count


def checksum(parts: Any) -> dict[str, Any]:
    state, size = xxhash.xxh3_64(), 0
    for part in parts:
        state.update(part)
        size += len(part)
    return {"size": size, "xxh3": state.hexdigest()}


def file_checksum(file: Any) -> dict[str, Any]:
    return checksum(iter(lambda: file.read(8 << 20), b""))


@contextlib.contextmanager
def _tfrecord(path: str, found: dict[str, Any]) -> Iterator[Callable[[Records], None]]:
    state = xxhash.xxh3_64()
    with open(path, "wb") as file:

        def write(records: Records) -> None:
            state.update(records.data.data)
            file.write(records.data.data)

        yield write
        found |= {"size": file.tell(), "xxh3": state.hexdigest()}


@contextlib.contextmanager
def _array_record(path: str, found: dict[str, Any]) -> Iterator[Callable[[Records], None]]:
    from array_record.python.array_record_module import ArrayRecordWriter

    @contextlib.contextmanager
    def as_storage_error() -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StorageError(str(error)) from None

    writer = ArrayRecordWriter(path, "group_size:1,uncompressed,max_parallelism:1")

    def write(records: Records) -> None:
        with as_storage_error():
            for payload in records.payloads():
                writer.write(payload)

    yield write
    with as_storage_error():
        writer.close()
    with open(path, "rb") as file:
        found |= file_checksum(file)


_WRITERS = {"tfrecord": _tfrecord, "array_record": _array_record}
FORMATS = tuple(_WRITERS)
