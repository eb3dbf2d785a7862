"""How the values of one root become one value for each example."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from h5_tfds.examples.layout import positions
from h5_tfds.examples.schema import objects
from h5_tfds.examples.values import Places, Values
from h5_tfds.hdf5.reading import Reading
from h5_tfds.hdf5.selection import Pick
from h5_tfds.hdf5.types import Element, Shape


class Column:
    """`shape` is that of one example. Where it holds a None, `read` gives an object array."""

    __slots__ = ()
    shape: Shape
    element: Element

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        raise NotImplementedError

    def fill(self, reading: Reading, rows: Pick, out: np.ndarray, at: Places) -> None:
        out[at] = self.read(reading, rows)

    def part(self, reading: Reading, rows: range) -> "Column":
        return self

    @property
    def grain(self) -> int:
        return 1

    @property
    def size(self) -> float:
        """How many elements are read for one example."""
        return math.prod(size or 0 for size in self.shape)


class Rows(Column):
    __slots__ = ("values", "axis", "shape", "element")

    def __init__(self, values: Values, axis: int):
        self.values, self.axis, self.element = values, axis, values.element
        self.shape = values.shape[:axis] + values.shape[axis + 1 :]

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        values = self.values.read(reading, self.axis, rows)
        return np.moveaxis(values, self.axis, 0) if self.axis else values

    def fill(self, reading: Reading, rows: Pick, out: np.ndarray, at: Places) -> None:
        self.values.fill(reading, self.axis, rows, out, at)

    def part(self, reading: Reading, rows: range) -> Column:
        return Rows(self.values.part(reading, self.axis, rows), self.axis)

    @property
    def grain(self) -> int:
        return self.values.grain(self.axis)


class Whole(Column):
    """All of the values, in every example of the root."""

    __slots__ = ("values", "shape", "element")

    def __init__(self, values: Values):
        self.values, self.shape, self.element = values, values.shape, values.element

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        values = self.values.read(reading)
        return (
            values[None] if len(rows) == 1 else np.broadcast_to(values, (len(rows), *values.shape))
        )

    def fill(self, reading: Reading, rows: Pick, out: np.ndarray, at: Places) -> None:
        if len(rows) == 1 and self.values.shape:
            length, place = self.values.shape[0], at.start if isinstance(at, slice) else at[0]
            self.values.fill(reading, 0, range(length), out[place], slice(0, length))
        else:
            out[at] = self.values.read(reading)

    def part(self, reading: Reading, rows: range) -> Column:
        return Whole(self.values.part(reading, 0, None))


class RowNumbers(Column):
    shape = ()
    element = Element(np.dtype(np.int64))

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        return positions(rows)


@dataclasses.dataclass(slots=True, eq=False)
class Windows(Column):
    inner: Column
    origin: int
    stride: int
    element: Element
    shape: Shape

    def _covered(self, rows: range) -> range:
        last = self.origin + (rows.stop - 1) * self.stride
        return range(self.origin + rows.start * self.stride, last + (self.shape[0] or 0))

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        length = self.shape[0] or 0
        if isinstance(rows, range) and self.stride <= 2 * length:
            values = self.inner.read(reading, self._covered(rows))
            windows = np.lib.stride_tricks.sliding_window_view(values, length, axis=0)
            return np.moveaxis(windows[:: self.stride], -1, 1)
        wanted = self.origin + positions(rows)[:, None] * self.stride + np.arange(length)
        unique, inverse = np.unique(wanted, return_inverse=True)
        return self.inner.read(reading, unique)[inverse.reshape(wanted.shape)]

    def part(self, reading: Reading, rows: range) -> Column:
        return dataclasses.replace(self, inner=self.inner.part(reading, self._covered(rows)))

    @property
    def size(self) -> float:
        return self.inner.size * max(self.shape[0] or 0, min(self.stride, 2 * (self.shape[0] or 0)))


@dataclasses.dataclass(slots=True, eq=False)
class Episodes(Column):
    """Example `i` is the rows from `edges[i - first]` to the next edge."""

    inner: Column
    edges: np.ndarray
    element: Element
    shape: Shape
    first: int = 0

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        at = positions(rows) - self.first
        starts, stops = self.edges[at].tolist(), self.edges[at + 1].tolist()
        if not isinstance(rows, range):
            return objects(self.inner.read(reading, range(a, b)) for a, b in zip(starts, stops))
        values = self.inner.read(reading, range(starts[0], stops[-1]))
        return objects(values[a - starts[0] : b - starts[0]] for a, b in zip(starts, stops))

    def part(self, reading: Reading, rows: range) -> Column:
        edges = self.edges[rows.start - self.first : rows.stop + 1 - self.first]
        inner = self.inner.part(reading, range(edges[0], edges[-1]))
        return dataclasses.replace(self, inner=inner, edges=edges, first=rows.start)

    @property
    def size(self) -> float:
        return self.inner.size * int(self.edges[-1] - self.edges[0]) / max(1, len(self.edges) - 1)


@dataclasses.dataclass(slots=True, eq=False)
class Converted(Column):
    """A function of another column, which takes and gives a whole block of it."""

    inner: Column
    function: Callable[[np.ndarray], np.ndarray]
    element: Element
    shape: Shape

    def read(self, reading: Reading, rows: Pick) -> np.ndarray:
        values = self.inner.read(reading, rows)
        if None not in self.inner.shape:
            return self.function(values)
        results = [self.function(value[None]) for value in values]
        return objects(r[0] for r in results) if None in self.shape else np.concatenate(results)

    def part(self, reading: Reading, rows: range) -> Column:
        return dataclasses.replace(self, inner=self.inner.part(reading, rows))

    @property
    def grain(self) -> int:
        return self.inner.grain

    @property
    def size(self) -> float:
        return max(self.inner.size, math.prod(size or 0 for size in self.shape))
