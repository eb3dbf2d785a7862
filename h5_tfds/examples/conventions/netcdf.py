"""NetCDF-4 and CF: named dimensions, and the values that xarray gives. Times stay numbers."""

import functools
from typing import Any

import h5py
import numpy as np

from h5_tfds.errors import Error
from h5_tfds.examples.conventions.plain import Convention, Found, single
from h5_tfds.examples.values import Derived, Values, Variable
from h5_tfds.hdf5.tree import Dataset, Group, Node, Walk
from h5_tfds.hdf5.types import BYTES, Element

_RENAMED = "_nc4_non_coord_"


class NetCdf(Convention):
    name = "NetCDF-4"

    def __init__(self, top: Group, decode: bool, dimension_names: bool):
        super().__init__(top, decode, dimension_names=True)
        self._scales = {
            node.path: node
            for node in Walk().nodes(top)
            if isinstance(node, Dataset) and node.text("CLASS") == "DIMENSION_SCALE"
        }
        # A group may define a dimension with the name of one further up; they are not the same.
        self._names: dict[str, str] = {}
        for path in sorted(self._scales, key=lambda path: path.count("/")):
            name = self._scales[path].name
            outer = (other for other, known in self._names.items() if known == name)
            hides = any(path.startswith(other.removesuffix(name)) for other in outer)
            self._names[path] = path[1:] if hides else name

    @staticmethod
    def declared(top: Group, attributes: set[str]) -> bool:
        if attributes & {"_NCProperties", "_nc3_strict"}:
            return True
        if "Conventions" in attributes and "CF" in top.text("Conventions"):
            return True
        return top.source.name.lower().endswith((".nc", ".nc4"))  # Early writers left no mark.

    def shown_as(self, name: str) -> str | None:
        return name.removeprefix(_RENAMED)

    def is_bookkeeping(self, attribute: str) -> bool:
        own = attribute.startswith(("_Netcdf4", "_nc3", "_NCProperties"))
        return own or attribute in ("CLASS", "NAME") or super().is_bookkeeping(attribute)

    def dims(self, node: Dataset, rank: int) -> tuple[str | None, ...]:
        scales, numbers = node.attribute("DIMENSION_LIST"), node.attribute("_Netcdf4Coordinates")
        if scales is not None and scales.shape == (rank,):
            return tuple(self._names.get(s[0].decode()) if len(s) else None for s in scales)
        if rank > 1 and numbers is not None and numbers.shape == (rank,):
            paths = {str(s.attribute("_Netcdf4Dimid")): path for path, s in self._scales.items()}
            return tuple(self._names.get(paths.get(str(number), "")) for number in numbers)
        return (self._names.get(node.path), *[None] * rank)[:rank]

    def variables(self, node: Node) -> Found | None:
        found = super().variables(node)
        if self.decode and isinstance(node, Dataset) and (variable := single(found)):
            element = variable.values.element
            if element.cell is None and element.dtype.kind in "iuf" and not element.enum:
                variable.values = _decoded(node, variable.values)
            elif node.id.dtype == "S1" and variable.dims and self._is_width(variable.dims[-1]):
                shape, variable.dims = variable.values.shape[:-1], variable.dims[:-1]
                variable.values = Derived((variable.values,), _joined, element, shape)
        return found

    def _is_width(self, dim: str | None) -> bool:
        """Whether a dimension only counts the characters of strings."""
        for path, scale in self._scales.items():
            if self._names[path] == dim and self.is_placeholder(scale):
                users: Any = (
                    scale.attribute_parts("REFERENCE_LIST") if scale.has("REFERENCE_LIST") else {}
                )
                paths = [part[0] for part in users.values() if part[1] == Element(BYTES)]
                nodes = [self.top.find(user.decode()) for found in paths for user in found]
                return all(n.id.dtype.kind == "S" for n in nodes if isinstance(n, Dataset))
        return False

    def example_axis(self, variables: list[Variable]) -> int | str:
        named = [v for v in variables if v.dims and v.dims[0] and v.values.nbytes]
        unlimited = {
            self._names[path]
            for path, scale in self._scales.items()
            if scale.id.get_space().get_simple_extent_dims(True)[:1] == (h5py.h5s.UNLIMITED,)
        }
        for variable in sorted(named, key=lambda v: -v.values.nbytes):
            for dim in variable.dims or ():
                if dim in unlimited:
                    return str(dim)
        data = [v for v in named if v.path not in self._scales] or named
        return str(max(data, key=lambda v: v.values.nbytes).dims[0]) if data else 0  # type: ignore[index]


def _joined(characters: np.ndarray) -> np.ndarray:
    if not characters.shape[-1]:
        return np.full(characters.shape[:-1], b"", object)
    fixed = np.ascontiguousarray(characters.astype("S1"))
    return fixed.view(f"S{fixed.shape[-1]}")[..., 0].astype(object)


def _numbers(node: Dataset, name: str) -> list[Any]:
    value = node.attribute(name)
    if value is not None and value.dtype == BYTES:
        raise Error(
            f"{node.source.name}: {node.path}@{name} is not a number. "
            "To read the stored values, pass decode=False."
        )
    return [] if value is None else list(value.flat)


def _decoded(node: Dataset, values: Values) -> Values:
    stored = plain = values.element.dtype
    if node.text("dtype") == "bool":
        function = functools.partial(np.asarray, dtype=bool)
        return Derived((values,), function, Element(np.dtype(bool)), values.shape)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, node.text("_Unsigned")))
    fills = [fill for fill in _numbers(node, "_FillValue") if fill == fill]
    if kind:
        plain = np.dtype(f"{kind}{stored.itemsize}")
        fills = [fill.astype(stored).view(plain) for fill in fills]
    fills += [fill for fill in _numbers(node, "missing_value") if fill == fill]
    scale, offset = ((_numbers(node, name) or [None])[0] for name in ("scale_factor", "add_offset"))
    if scale is None and offset is None:
        dtype = np.promote_types(plain, np.float32) if fills and plain.kind != "f" else plain
    elif offset is None:
        dtype = scale.dtype if scale.dtype.kind == "f" else np.dtype(float)
    else:
        narrow = scale is not None and scale.dtype == offset.dtype == np.float32
        dtype = np.dtype("f4" if narrow and plain.name not in ("int32", "uint32") else "f8")
    if dtype == stored and not fills and scale is None and offset is None:
        return values
    where = f"{node.source.name}: {node.path}"
    unpack = functools.partial(_unpack, where, plain, dtype, fills, scale, offset)
    return Derived((values,), unpack, Element(dtype), values.shape)


def _unpack(
    where: str, plain: Any, dtype: Any, fills: list[Any], scale: Any, offset: Any, raw: np.ndarray
) -> np.ndarray:
    raw = raw.view(plain)
    values = raw.astype(dtype)
    for fill in fills:
        values[raw == fill] = np.nan
    if fills and raw.dtype.kind in "iu" and raw.itemsize == 8 and (abs(values) >= 2**53).any():
        raise Error(
            f"{where} holds integers that the float64 of its fill value would round. "
            "To read the stored values, pass decode=False."
        )
    if scale is not None:
        values *= scale
    if offset is not None:
        values += offset
    return values
