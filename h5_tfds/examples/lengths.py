"""Which variables run along the example axis, which are side tables, and which disagree."""

import collections

import numpy as np

from h5_tfds.errors import Error, Offer, listed
from h5_tfds.examples import hints, split_names
from h5_tfds.examples.metadata import relative
from h5_tfds.examples.options import Name
from h5_tfds.examples.survey import Root
from h5_tfds.examples.values import Variable
from h5_tfds.hdf5.types import BYTES


def length(variable: Variable, axis: int | str) -> int | None:
    own = variable.axis(axis)
    return None if own is None else variable.values.shape[own]


def side_tables(roots: list[Root], axis: int | str) -> set[Name]:
    """With no `fields`: the names of all that does not run along the axis."""
    sides: set[Name] = set()
    weights: collections.Counter[Name] = collections.Counter()
    for root in roots:
        for name, variable in root.variables.items():
            if variable.only_if_named or variable.axis(axis) is None:
                sides.add(name)
            else:
                weights[name] += variable.values.nbytes
    for name in sides & weights.keys():
        shapes = {
            root.variables[name].values.shape: root for root in roots if name in root.variables
        }
        lines = "".join(f"\n  {root}: {shape}" for shape, root in list(shapes.items())[:12])
        raise Error(f"{'/'.join(name)} differs in rank: only at times has it a row axis.{lines}")
    if not weights or isinstance(axis, str):  # A name leaves nothing to infer from lengths.
        return sides
    main = max(weights, key=weights.__getitem__)
    having = [root for root in roots if main in root.variables]
    longest = max(having, key=lambda root: length(root.variables[main], axis) or 0)
    rows = length(longest.variables[main], axis) or 0
    found = {name: v for name, v in longest.variables.items() if name in weights}
    agreeing = {name: v for name, v in found.items() if length(v, axis) == rows}
    odd = []
    for name in found.keys() - agreeing.keys():
        variable = found[name]
        sizes = {length(r.variables[name], axis) for r in roots if name in r.variables}
        if len(sizes) > 1 and any(_agree(root, name, main, axis) for root in having):
            continue
        if _is_grid(variable, agreeing, axis, rows):
            sides.add(name)
        elif len(sizes) == 1 and _is_side_table(name, variable, agreeing, axis, rows):
            odd.append(name)
    # What is as long as some data that disagrees belongs with that data.
    others = {length(v, axis) for name, v in found.items() if name not in {*sides, *odd}}
    odd = [name for name in odd if length(found[name], axis) not in others]
    # Many of them are no tables beside the data, but the data (a model's weights).
    if sum(found[name].values.element.dtype != BYTES for name in odd) <= 1 + len(agreeing):
        sides.update(odd)
    return sides


def _agree(root: Root, one: Name, other: Name, axis: int | str) -> bool:
    found = root.variables
    return one in found and length(found[one], axis) == length(found[other], axis)


def _inner(variable: Variable, axis: int | str) -> tuple[int, ...]:
    own = variable.axis(axis)
    return tuple(size for i, size in enumerate(variable.values.shape) if i != own)


def _is_grid(variable: Variable, rows: dict[Name, Variable], axis: int | str, count: int) -> bool:
    """Coordinates along another axis of the data, or an array shaped like one example."""
    shape, inner = variable.values.shape, [_inner(v, axis) for v in rows.values()]
    if variable.values.nbytes > hints.SIDE_BYTES or abs(shape[0] - count) <= max(1, count // 20):
        return False
    if len(shape) > 1:
        return shape in inner
    if variable.values.element.dtype.kind not in "iuf" or variable.values.element.cell:
        return variable.values.element.dtype == BYTES and any(shape[0] in s for s in inner)
    if not any(size in (shape[0], shape[0] - 1) for sizes in inner for size in sizes):
        return False
    values = variable.values.load()
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _is_side_table(
    name: Name, variable: Variable, rows: dict[Name, Variable], axis: int | str, count: int
) -> bool:
    size, values = length(variable, axis) or 0, variable.values
    if values.nbytes > hints.SIDE_BYTES or any(name[-1] == other[-1] for other in rows):
        return False
    if values.element.dtype == BYTES and values.element.cell is None and 2 * size <= count:
        return len(set(values.load().flat)) == np.prod(values.shape)  # Class names.
    inner = _inner(variable, axis)
    more_examples = inner and any(inner == _inner(other, axis) for other in rows.values())
    if not size or more_examples or split_names.SPLIT_WORD.search(name[-1]):
        return False
    small = 8 * values.nbytes <= sum(other.values.nbytes for other in rows.values())
    return 4 * size <= count or (size >= 4 * count and small)


def disagreement(root: Root, variables: dict[Name, Variable], axis: int | str) -> Error:
    by_length: dict[int, dict[Name, Variable]] = {}
    for name, variable in variables.items():
        by_length.setdefault(length(variable, axis) or 0, {})[name] = variable
    order = sorted(by_length, key=lambda n: -sum(v.values.nbytes for v in by_length[n].values()))
    width = len(str(max(order)))
    lines = [
        f"\n  {rows:>{width}} rows: {listed(_where(v, root) for v in by_length[rows].values())}"
        for rows in order[:12]
    ]
    offers = split_names.offers(root, (list(own.values()) for own in by_length.values()))
    agreeing = by_length[order[0]]
    if all(variable.spec.name is None for variable in variables.values()):
        paths = [relative(variable.path, root.path) or "." for variable in agreeing.values()]
        offers.append(Offer("read those that agree", {"fields": list(dict.fromkeys(paths))}))
    if len({variable.values.shape[-1] for variable in variables.values()}) == 1:
        offers.append(Offer("read along the last axis", {"axis": -1}))
    each = "file" if root.path == "/" else "root"
    offers.append(Offer(f"read each {each} as one example", {"axis": None}))
    return Error(f"{root}: the datasets disagree on the number of rows.{''.join(lines)}", offers)


def _where(variable: Variable, root: Root) -> str:
    source = getattr(getattr(variable.values, "array", None), "source", root.source)
    return variable.path + (f" (in {source.name})" if source != root.source else "")
