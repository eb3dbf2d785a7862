"""Blocks, read ahead on our own threads, as a `tf.data.Dataset`."""

import dataclasses
import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from h5_tfds import limits
from h5_tfds.errors import Error
from h5_tfds.examples.schema import Field, nest, objects
from h5_tfds.hdf5.reading import Session, default_cache
from h5_tfds.hdf5.selection import Pick
from h5_tfds.hdf5.types import BYTES
from h5_tfds.records.shards import Examples, read_records
from h5_tfds.stream import order
from h5_tfds.stream.source import check_none_dropped
from h5_tfds.workers import exact_floats

# Graph-building code that is plain Python: AutoGraph would only spend time rewriting it.
do_not_convert = tf.autograph.experimental.do_not_convert

Arrays = list[np.ndarray]
_ID = Field(("tfds_id",), BYTES, ())
_RECORD = Field(("record",), BYTES, ())


@dataclasses.dataclass(frozen=True)
class Stream:
    examples: Examples
    spans: Sequence[range]
    shuffle: bool = False
    seed: int | None = None
    reshuffle: bool = True
    exact: bool = False  # The spans are a slice, which means nothing if examples are dropped.
    ids: Callable[[Pick], list[bytes]] | None = None
    parse: Callable[[tf.Tensor], dict[str, Any]] | None = None  # If set, records are handed over.
    parsers: int | None = None
    repeat: bool = False
    finish: Callable[[dict[str, Any]], Any] = lambda example: example

    @property
    def fields(self) -> tuple[Field, ...]:
        return ((_RECORD,) if self.parse else self.examples.schema) + ((_ID,) if self.ids else ())

    @property
    def specs(self) -> list[tf.TensorSpec]:
        return [spec for field in self.fields for spec in _specs(field)]

    def dataset(self, batch_size: int | None) -> tf.data.Dataset:
        blocks = generated(self._epochs(), self.specs)
        return self.unpacked(blocks.repeat() if self.repeat else blocks, batch_size)

    def unpacked(self, blocks: tf.data.Dataset, batch_size: int | None) -> tf.data.Dataset:
        """Examples or batches, from a dataset of what `arrays` gives."""
        if self.parse:
            parsers = self.parsers or limits.threads()
            examples = blocks.unbatch().map(self._parsed, parsers, deterministic=True)
        elif all(field.dense for field in self.fields):
            blocks = blocks.map(self._example)
            return blocks.rebatch(batch_size) if batch_size else blocks.unbatch()
        else:
            examples = blocks.flat_map(self._split)
        return padded(examples, batch_size) if batch_size else examples

    @do_not_convert
    def _example(self, *values: tf.Tensor) -> Any:
        return self.finish(nest({field.name: value for field, value in zip(self.fields, values)}))

    def _parsed(self, record: tf.Tensor, *ids: tf.Tensor) -> Any:
        assert self.parse
        return self.finish(self.parse(record) | dict(zip(_ID.name, ids)))

    @do_not_convert
    def _split(self, *columns: tf.Tensor) -> tf.data.Dataset:
        parts = iter(columns)
        flats, rows = [], []
        for field in self.fields:
            flats.append(None if field.dense else next(parts))
            rows.append(next(parts) if field.dense else (next(parts), next(parts), next(parts)))

        def example(*row: Any) -> Any:
            return self._example(
                *[
                    own if flat is None else _restored(field, flat, *own)
                    for field, flat, own in zip(self.fields, flats, row)
                ]
            )

        return tf.data.Dataset.from_tensor_slices(tuple(rows)).map(example)

    def _epochs(self) -> Callable[[], Iterator[Arrays]]:
        layout, remote = self.examples.layout, self.examples.remote
        seed, epochs = shared_seed(self.seed) if self.shuffle else 0, itertools.count()

        def epoch() -> Iterator[Arrays]:
            items: Iterator[Any]
            if self.shuffle and self.spans:
                random = np.random.default_rng([seed, next(epochs) if self.reshuffle else 0])
                size = order.window_bytes(layout)
                items = order.shuffled(layout, self.spans, remote, random)
            else:
                size = layout.block_bytes()
                items = (rows for span in self.spans for rows in layout.blocks(span, size))
            with Session(remote, default_cache()) as session:
                depth = min(session.depth(size), 2) if self.shuffle else session.depth(size)
                for arrays in session.ahead(lambda item: self.arrays(item, session), items, depth):
                    if len(arrays[-1]):
                        yield arrays

        return epoch

    def arrays(self, item: Any, session: Session) -> Arrays:
        """A block as arrays that fit `specs`. `item` is example numbers, or a shuffled window."""
        wanted = item if not isinstance(item, tuple) else order.window_rows(*item)
        if self.parse:
            rows, records = read_records(self.examples, wanted, session)
            arrays = [objects(records.payloads())]
        else:
            rows, columns = self.examples.read(wanted, session)
            schema = self.examples.schema
            arrays = [a for field in schema for a in _arrays(field, columns[field.name], session)]
        if self.exact:
            check_none_dropped(wanted, rows)
        return [*arrays, objects(self.ids(rows))] if self.ids else arrays


def shared_seed(seed: int | None) -> int:
    """A seed on which all workers agree, since auto-sharding needs them to shuffle alike."""
    if seed is None:
        seed = tf.compat.v1.random.get_seed(None)[1]  # Follows `tf.random.set_seed`.
    if seed is None:
        with tf.init_scope():
            job = tf.DeviceSpec.from_string(tf.constant(0).device).job
        seed = secrets.randbits(63) if job in (None, "localhost") else 0
    return int(seed) % (1 << 64)


def generated(make: Callable[[], Iterator[Arrays]], specs: list[tf.TensorSpec]) -> tf.data.Dataset:
    """`Dataset.from_generator` without its copy of every array.

    The generator yields only tickets, which `numpy_function` exchanges for the arrays. It is
    closed when its iterator is dropped, and that ends its threads.
    """
    waiting: dict[int, Arrays] = {}
    numbers = itertools.count()

    def tickets() -> Iterator[int]:
        number = next(numbers)
        try:
            for waiting[number] in make():
                yield number
        finally:
            waiting.pop(number, None)

    @do_not_convert
    def exchange(ticket: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return from_numpy(lambda number: waiting.pop(int(number)), [ticket], specs)

    signature = tf.TensorSpec((), tf.int64)
    return tf.data.Dataset.from_generator(tickets, output_signature=signature).map(exchange)


@do_not_convert
def from_numpy(
    function: Callable[..., Arrays], inputs: Sequence[Any], specs: Sequence[tf.TensorSpec]
) -> tuple[tf.Tensor, ...]:
    def exactly(*values: Any) -> Arrays:
        with exact_floats():
            return function(*values)

    tensors = tf.nest.flatten(tf.numpy_function(exactly, inputs, [spec.dtype for spec in specs]))
    for tensor, spec in zip(tensors, specs):
        tensor.set_shape(spec.shape)
    return tuple(tensors)


def padded(
    examples: tf.data.Dataset, batch_size: int, drop_remainder: bool = False
) -> tf.data.Dataset:
    specs = tf.nest.flatten(examples.element_spec)
    if any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
        raise Error("Examples that hold a nested dataset cannot be batched. Batch its elements.")
    if any(isinstance(spec, tf.RaggedTensorSpec) for spec in specs):
        return examples.ragged_batch(batch_size, drop_remainder)
    return examples.padded_batch(batch_size, drop_remainder=drop_remainder)


def tf_dtype(dtype: np.dtype) -> tf.DType:
    return tf.string if dtype == BYTES else tf.as_dtype(dtype)


def _specs(field: Field) -> list[tf.TensorSpec]:
    """A column of varying shapes travels as its values end to end, with starts, sizes, shapes."""
    if field.dense:
        return [tf.TensorSpec((None, *field.shape), tf_dtype(field.dtype))]
    places = [tf.TensorSpec((None, rank), tf.int64) for rank in (1, 1, len(field.shape))]
    return [tf.TensorSpec((None,), tf_dtype(field.dtype)), *places]


def _arrays(field: Field, column: np.ndarray, session: Session) -> Arrays:
    if field.dense:
        return [column]
    shapes = np.array([value.shape for value in column], np.int64).reshape(-1, len(field.shape))
    sizes = shapes.prod(axis=1, keepdims=True)
    if len(column) == 1:
        flat = column[0].ravel()
    else:
        flat = session.empty((int(sizes.sum()),), field.dtype)
        np.concatenate([flat[:0], *column], axis=None, out=flat)
    return [flat, sizes.cumsum(axis=0) - sizes, sizes, shapes]


def _restored(field: Field, flat: Any, start: Any, size: Any, shape: Any) -> tf.Tensor:
    value = tf.reshape(tf.slice(flat, start, size), shape)
    value.set_shape(field.shape)
    return value
