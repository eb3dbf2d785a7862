"""Virtual datasets, assembled here: the library would read a missing source as fill values."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import h5py
import numpy as np

from h5_tfds.errors import Error, MissingFile
from h5_tfds.hdf5.array import Array, Box
from h5_tfds.hdf5.reading import Reading
from h5_tfds.hdf5.selection import Pick, read_picks

UNLIMITED = h5py.h5s.UNLIMITED


class Mapping(NamedTuple):
    array: Array
    taken: tuple[Pick, ...]
    placed: tuple[Pick, ...]


@dataclasses.dataclass(slots=True, eq=False)
class Virtual(Array):
    mappings: tuple[Mapping, ...] = ()
    background: np.ndarray | None = None  # For positions that no mapping covers.

    def fill(self, reading: Reading, box: Box, out: np.ndarray) -> None:
        out[...] = self.background
        for array, taken, placed in self.mappings:
            crops = [_crop(pick, rows) for pick, rows in zip(placed, box)]
            if any(crop.start >= crop.stop for crop in crops):
                continue
            here = [pick[crop] for pick, crop in zip(placed, crops)]
            with Reading(reading.session) as own:  # One source open at a time.
                if _long_axes(taken) == _long_axes(placed):
                    long = (crop for crop, pick in zip(crops, placed) if len(pick) > 1)
                    picks = tuple(pick[next(long)] if len(pick) > 1 else pick for pick in taken)
                    block = read_picks(array, own, picks).reshape(tuple(map(len, here)))
                else:  # The mapping changes the shape, and elements pair up in C order.
                    block = read_picks(array, own, taken).reshape(tuple(map(len, placed)))
                    block = block[tuple(crops)]
            if self.dtype.kind in "iu" and not np.can_cast(block.dtype, self.dtype):
                limit = np.iinfo(self.dtype)  # The library clamps where NumPy would wrap.
                block = block.clip(limit.min, limit.max)
            if all(isinstance(pick, range) for pick in here):
                at = [(p[0] - rows.start, len(p)) for p, rows in zip(here, box)]
                out[tuple(slice(start, start + count) for start, count in at)] = block
            else:
                out[np.ix_(*(np.asarray(p) - rows.start for p, rows in zip(here, box)))] = block

    def grain(self, axis: int) -> int:
        first = self.mappings[0].array if self.mappings else None
        return first.grain(axis) if first and len(first.shape) == len(self.shape) else 1


def mappings(
    creation: h5py.h5p.PropDCID, whole: Array, find: Callable[[str, str], Array]
) -> Iterator[Mapping]:
    """`find(file, dataset)` gives a source, or raises."""
    for i in range(creation.get_virtual_count()):
        names = creation.get_virtual_filename(i), creation.get_virtual_dsetname(i)
        placed, endless = _picks(creation.get_virtual_vspace(i), whole.shape, whole)
        numbered = any("%b" in name.replace("%%", "") for name in names)
        for number in itertools.count() if numbered else [0]:
            part = list(placed)
            if numbered:  # One source for each block along the unlimited axis.
                axis, block = endless[0]
                part[axis] = placed[axis][number * block : (number + 1) * block]
            if not all(map(len, part)):
                break
            array = find(*(_numbered(name, number) for name in names))
            taken, _ = _picks(creation.get_virtual_srcspace(i), array.shape, whole)
            beyond = len(taken) != len(array.shape) or any(
                len(pick) and pick[-1] >= size for pick, size in zip(taken, array.shape)
            )
            if beyond or math.prod(map(len, taken)) != math.prod(map(len, part)):
                raise MissingFile(
                    f"its source {array} has shape {array.shape}, not the shape it was mapped with"
                )
            if array.dtype != whole.dtype and {array.dtype.kind, whole.dtype.kind} - {*"iuf"}:
                raise Error(f"its source {array} holds {array.type}, not {whole.type}")
            yield Mapping(array, taken, tuple(part))


def _numbered(name: str, number: int) -> str:
    return "%".join(part.replace("%b", str(number)) for part in name.split("%%"))


def _picks(
    space: h5py.h5s.SpaceID, shape: tuple[int, ...], whole: Array
) -> tuple[tuple[Pick, ...], list[tuple[int, int]]]:
    """A selection as one pick for each axis, and the (axis, block) that grows without limit."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(map(range, shape)), []
    if space.get_select_type() == h5py.h5s.SEL_NONE:
        return tuple(range(0) for _ in shape), []
    if not space.is_regular_hyperslab():
        raise Error("it maps an irregular selection, which cannot be read safely")
    picks: list[Pick] = []
    endless = []
    for axis, (start, stride, count, block) in enumerate(zip(*space.get_regular_hyperslab())):
        stop = start + (count - 1) * stride + block
        if UNLIMITED in (count, block):
            if whole.source.remote:
                raise Error("its size follows its sources, which cannot be known over a URL")
            stop = shape[axis]
            endless.append((axis, block))
        if count == 1 or stride == block:
            picks.append(range(start, stop))
        else:
            positions = (np.arange(start, stop, stride)[:, None] + np.arange(block)).ravel()
            picks.append(positions[positions < stop])
    return tuple(picks), endless


def _crop(pick: Pick, rows: range) -> slice:
    if isinstance(pick, range):
        return slice(max(0, rows.start - pick.start), min(len(pick), rows.stop - pick.start))
    return slice(*pick.searchsorted((rows.start, rows.stop)))


def _long_axes(picks: tuple[Pick, ...]) -> list[int]:
    return [len(pick) for pick in picks if len(pick) > 1]
