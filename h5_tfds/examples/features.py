"""From the columns of one feature in every root to its field, and the columns that give it."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from h5_tfds.errors import Error
from h5_tfds.examples import images
from h5_tfds.examples.columns import Column, Converted, Whole
from h5_tfds.examples.options import FieldSpec, Name
from h5_tfds.examples.schema import Field, common_dtype, common_shape
from h5_tfds.examples.survey import Root
from h5_tfds.examples.values import Held, Variable
from h5_tfds.hdf5.reading import Reading, Session
from h5_tfds.hdf5.types import BYTES, Element, each_cell

INT64 = np.dtype(np.int64)
MOST_CLASSES = 1_000_000


class Use(NamedTuple):
    """One root's column of a feature, and the rows of it that are examples."""

    root: Root
    variable: Variable
    column: Column
    rows: range

    def __str__(self) -> str:
        return f"{self.root.source.name}: {self.variable.path}"

    def converted(self, function: Callable[..., Any], element: Element, shape: Any = None) -> "Use":
        shape = self.column.shape if shape is None else shape
        return self._replace(column=Converted(self.column, function, element, shape))

    def load(self, rows: range) -> np.ndarray:
        with Session() as session, Reading(session) as reading:
            return self.column.read(reading, rows)

    def all_values(self) -> Iterator[np.ndarray]:
        step = max(1, int(1e6 / max(1, self.column.size)))
        for start in range(0, len(self.rows), step):
            values = self.load(self.rows[start : start + step])
            yield (
                np.concatenate([v.ravel() for v in values]) if None in self.column.shape else values
            )


def derive(name: Name, uses: list[Use]) -> tuple[Field, list[Column]]:
    if any(use.variable.spec.path for use in uses):
        uses = [_as_asked(use) for use in uses]
    features = {use.variable.spec.feature for use in uses} - {None}
    if len(features) > 1:
        raise Error(f"The splits disagree on the `feature` of {'/'.join(name)!r}.")
    extra: dict[str, Any] = {}
    if features == {"image"}:
        uses, extra = _images(uses)
    elif features == {"text"}:
        uses = [_as_text(use) for use in uses]
    elif features or any(use.column.element.enum for use in uses):
        uses, extra = _labels(uses, asked=bool(features))
    return dataclasses.replace(_unified(name, uses), **extra), [use.column for use in uses]


def default_column(field: Field, spec: FieldSpec) -> Column:
    """What stands in for a field where it is absent. `[]` is an empty array of any rank."""
    where = f"The default of {field.key!r}, {spec.default!r},"
    value = constant(spec.default)
    if field.kind == "label" and isinstance(spec.default, str) and spec.default in field.names:
        value = np.array(field.names.index(spec.default))
    if field.ragged:
        cell = Element(field.dtype, field.shape[field.ragged :] or None)
        return Whole(Held(np.empty((0,) * field.ragged, cell.held_as), cell))
    if not value.size and field.shape:
        return Whole(Held(np.empty(field.sizes, field.dtype)))
    if (value.dtype == BYTES) != (field.dtype == BYTES):
        raise Error(f"{where} does not fit a feature of {field}.")
    if field.dtype.kind in "iub" and (value != cast(where, field.dtype, value)).any():
        raise Error(f"{where} does not fit a feature of {field}.")
    if field.kind == "label" and ((value < -1) | (value >= len(field.names))).any():
        raise Error(f"{where} is no class of its {len(field.names)}, nor -1.")
    given = ((0,) * len(field.shape) + value.shape)[value.ndim :]
    shape = [own if size is None else size for size, own in zip(field.shape, given)]
    try:
        return Whole(Held(np.broadcast_to(value.astype(field.dtype), shape)))
    except ValueError:
        raise Error(f"{where} does not fit a feature of {field}.") from None


def constant(value: Any) -> np.ndarray:
    array = np.array(value)
    return each_cell(str.encode, array) if array.dtype.kind == "U" else array


def _unified(name: Name, uses: list[Use]) -> Field:
    kinds = {(use.column.element[:2], use.column.shape): use for use in reversed(uses)}
    first = uses[0].column
    dtype = common_dtype({use.column.element.dtype for use in kinds.values()})
    for use in kinds.values():
        mine = use.column
        if len(mine.shape) != len(first.shape) or len(mine.element.cell or ()) != len(
            first.element.cell or ()
        ):
            why = "rank"
        elif dtype is None and common_dtype({mine.element.dtype, first.element.dtype}) is None:
            why = "type, and no type holds both exactly. To cast, give the field a `dtype`"
        else:
            continue
        raise _conflict(name, why, [uses[0], use])
    if dtype is None:
        raise _conflict(name, "type, and no type holds all exactly", list(kinds.values())[:6])
    shape = common_shape(use.column.shape for use in kinds.values())
    if first.element.cell is None:
        return Field(name, dtype, shape)
    cell = common_shape(use.column.element.cell or () for use in kinds.values())
    if all(size == 1 for size in shape) or (None not in cell and 0 not in shape):
        return Field(name, dtype, shape + cell)
    return Field(name, dtype, shape + cell, ragged=len(shape))


def _conflict(name: Name, why: str, uses: list[Use]) -> Error:
    lines = "".join(f"\n  {use}: {use.column.element} {use.column.shape}" for use in uses)
    return Error(f"The feature {'/'.join(name)!r} differs in {why}.{lines}")


def _as_asked(use: Use) -> Use:
    spec, element = use.variable.spec, use.column.element
    if spec.json is not None:
        if element != Element(BYTES):
            raise Error(f"{use} holds {element}, not the text that `json` reads.")
        use = use.converted(functools.partial(_json_members, str(use), spec.json), element)
    if spec.select is not None:
        use = _selected(use, spec.select)
    if spec.dtype is not None:
        if element.dtype == BYTES:
            raise Error(f"{use} holds strings, which cannot be cast to {spec.dtype}.")
        function = functools.partial(cast, str(use), spec.dtype)
        if element.cell is not None:
            function = functools.partial(each_cell, function)
        use = use.converted(function, Element(spec.dtype, use.column.element.cell))
    return use


def _json_members(where: str, key: str, texts: np.ndarray) -> np.ndarray:
    def member(text: bytes) -> bytes:
        try:
            value = json.loads(text)[key]
        except (ValueError, KeyError, TypeError):
            raise Error(f"{where} is no JSON object with the key {key!r}.") from None
        return (value if isinstance(value, str) else json.dumps(value)).encode()

    return each_cell(member, texts)


def cast(where: str, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """Rounds where the type must, but never wraps, overflows or drops an imaginary part."""
    if values.dtype.kind == "c" and dtype.kind != "c":
        raise Error(f"{where} is complex, which {dtype} cannot hold.")
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
    if dtype.kind in "iu" and values.size:
        low, high, limit = values.min().item(), values.max().item(), np.iinfo(dtype)
        fits = limit.min - 1 < low and high < limit.max + 1
    else:
        fits = dtype.kind != "f" or bool((np.isfinite(result) == np.isfinite(values)).all())
    if not fits:
        raise Error(f"{where} holds values outside the range of {dtype}.")
    return result


def _selected(use: Use, index: tuple[Any, ...]) -> Use:
    element, shape = use.column.element, use.column.shape
    in_cells = element.cell is not None and not shape
    shape = (element.cell or ()) if in_cells else shape
    try:  # Two sizes for each unknown dimension show which ones of the result depend on it.
        probes = (
            np.broadcast_to(0, [big if n is None else n for n in shape]) for big in (9**5, 9**6)
        )
        result = common_shape(np.shape(probe[index]) for probe in probes)
    except IndexError as error:
        raise Error(f"{use}: `select` does not fit an example of shape {shape}: {error}.") from None
    if in_cells:
        function = functools.partial(
            _select_cells, str(use), index, None if result else element.dtype
        )
        return use.converted(function, element._replace(cell=result or None))
    return use.converted(functools.partial(_select, str(use), index), element, result)


def _select(where: str, index: tuple[Any, ...], values: np.ndarray) -> np.ndarray:
    try:
        if any(isinstance(part, list | tuple) for part in index):  # These may move the first axis.
            return np.stack([value[index] for value in values])
        return values[(slice(None), *index)]
    except IndexError as error:
        raise Error(f"{where}: `select` does not fit one of its examples: {error}.") from None


def _select_cells(where: str, index: Any, scalar: np.dtype | None, cells: np.ndarray) -> np.ndarray:
    result = each_cell(lambda cell: _select(where, index, cell[None])[0], cells)
    return result if scalar is None else result.astype(scalar)


def _as_text(use: Use) -> Use:
    element = use.column.element
    if element.dtype == BYTES:
        return use
    if element.dtype.itemsize > 1 or not (element.cell or use.column.shape):
        raise Error(f"{use} holds {element}; text needs strings, or rows of bytes.")
    shape = use.column.shape if element.cell else use.column.shape[:-1]
    return use.converted(functools.partial(images.as_files, element), Element(BYTES), shape)


def _labels(uses: list[Use], asked: bool) -> tuple[list[Use], dict[str, Any]]:
    enums = {use.column.element.enum: use for use in uses}
    given = {use.variable.spec.names: use for use in uses if use.variable.spec.names}
    by_name = all(use.column.element.by_name for use in uses)
    numbers = {pair for enum in enums for pair in enum}
    if len(given) > 1 or not (
        by_name or len(dict(numbers)) == len({n for _, n in numbers}) == len(numbers)
    ):
        places = "".join(f"\n  {use}" for use in (given if len(given) > 1 else enums).values())
        raise Error(f"The class names differ, so that one number would mean two classes.{places}")
    names: Any = next(iter(given), None)
    if not names and by_name:
        names = tuple(dict.fromkeys(name for enum in enums for name, _ in enum))
    elif not names and numbers and sorted(n for _, n in numbers) == list(range(len(numbers))):
        names = tuple(name for name, _ in sorted(numbers, key=lambda pair: pair[1]))
    fit = all(len(u.column.shape) <= 1 and u.column.element.cell is None for u in uses)
    if asked and all(size == 1 for use in uses for size in use.column.shape):
        uses = [_selected(use, (0,) * len(use.column.shape)) for use in uses]
    elif not asked and not (names and fit):
        return uses, {
            "names": tuple(f"{n}={name}" for name, n in sorted(numbers, key=lambda p: p[1]))
        }
    if any(len(use.column.shape) > 1 or use.column.element.cell for use in uses):
        raise Error(f"{uses[0]} has shape {uses[0].column.shape}; a label is a number or a list.")
    names = names or _classes_seen(uses)
    number = {name: i for i, name in enumerate(names)}
    converted = []
    for use in uses:
        element = use.column.element
        table: Any = None
        if element.dtype == BYTES:
            table = {name.encode(): i for name, i in number.items()}
        elif element.by_name and not given:
            table = np.array([*(number[name] for name, _ in element.enum), -1])
        function = functools.partial(class_numbers, str(use), len(names), table)
        converted.append(use.converted(function, Element(INT64)))
    return converted, {"kind": "label", "names": names}


def _classes_seen(uses: list[Use]) -> tuple[str, ...]:
    seen = {v for use in uses for values in use.all_values() for v in np.unique(values).tolist()}
    if uses[0].column.element.dtype == BYTES:
        return tuple(sorted(value.decode(errors="replace") for value in seen))
    most = max(seen, default=0)
    if not most < MOST_CLASSES:
        raise Error(f"{uses[0]} holds {most}, past the limit of {MOST_CLASSES:,} classes.")
    return tuple(map(str, range(max(1, math.floor(most) + 1))))


def class_numbers(where: str, count: int, table: Any, values: np.ndarray) -> np.ndarray:
    if isinstance(table, dict):
        if unknown := set(values.flat) - table.keys():
            raise Error(f"{where} holds {unknown.pop()!r}, which is none of its class names.")
        return each_cell(table.get, values).astype(INT64)
    count = count if table is None else len(table) - 1
    wrong = ~((values >= -1) & (values < count))
    if values.dtype.kind == "f":
        wrong |= values != np.floor(values)
    if wrong.any():
        raise Error(f"{where} holds {values[wrong][0]}, but its classes are 0 to {count - 1}.")
    return values.astype(INT64) if table is None else table[values]


def image_headers(use: Use) -> list[images.Header | None]:
    """Of the first and the last few images, if the column can hold image files at all."""
    element = use.column.element
    if element.dtype != BYTES and (
        element.dtype != np.uint8 or not (element.cell or use.column.shape)
    ):
        return [None]
    rows = (use.rows[:1], use.rows[-1:]) if len(use.rows) > 1 else (use.rows,)
    blocks = [use.load(part) for part in rows if part]
    blocks = [b[0][None] if None in use.column.shape else b for b in blocks]
    if element.held_as != BYTES:
        blocks = [b.reshape(-1, b.shape[-1])[:4] for b in blocks if b.size]
    return [images.header(f) for b in blocks for f in images.as_files(element, b).ravel()[:4]]


def _images(uses: list[Use]) -> tuple[list[Use], dict[str, Any]]:
    first = uses[0].column
    some = uses[:: max(1, len(uses) // 4)]
    is_pixels = (
        first.element.held_as != BYTES and len(first.shape) >= 3 and first.shape[-1] in (1, 3, 4)
    )
    headers = [] if is_pixels else [h for use in some for h in image_headers(use) if h]
    if headers:
        channels = uses[0].variable.spec.channels or max(h.channels for h in headers)
        most = headers[0]._replace(channels=channels)
        converted = []
        for use in uses:
            element, shape = use.column.element, use.column.shape
            function = functools.partial(images.checked_files, str(use), element, most)
            shape = shape if element.held_as == BYTES else shape[:-1]
            converted.append(use.converted(function, Element(BYTES), shape))
        uses, lead = converted, len(converted[0].column.shape)
        extra = {"kind": "encoded", "pixels": (None, None, channels), "depth": most.depth}
    else:
        if len(first.shape) == 2:
            uses = [_selected(use, (..., None)) for use in uses]
        shape = common_shape(use.column.shape for use in uses)
        wrong = any(use.column.element != Element(np.dtype(np.uint8)) for use in uses)
        if wrong or len(shape) < 3 or shape[-1] not in (1, 3, 4) or 0 in shape[-3:]:
            raise Error(
                f"{uses[0]} holds {first.element} {first.shape}. An image is a PNG or JPEG file, "
                "or uint8 of shape (height, width) or (height, width, 1, 3 or 4)."
            )
        extra, lead = {"kind": "image", "pixels": shape[-3:], "format": "png"}, len(shape) - 3
    if lead > 1:
        raise Error(f"{uses[0]} holds a grid of images for each example; only a list is possible.")
    return uses, extra
