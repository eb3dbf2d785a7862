"""Datasets whose names say which split they belong to, as `x_train` and `x_test` do."""

import re
from collections.abc import Iterable
from typing import Any

from h5_tfds.errors import Error, Offer, listed
from h5_tfds.examples import hints
from h5_tfds.examples.metadata import relative
from h5_tfds.examples.survey import Root
from h5_tfds.examples.values import Variable
from h5_tfds.hdf5.types import BYTES

SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(hints.SPLIT_NAMES)})(?![a-z])", re.IGNORECASE)
_CLASSES = re.compile("class|label|categor", re.IGNORECASE)

Splits = dict[str, dict[str, Variable]]  # By split, and by the name that is left without it.


def refuse_mixed(root: Root, variables: list[Variable]) -> None:
    """Splits of one length would pass for columns, and put the test set into every example."""
    splits = _by_split(root, [variables])
    paths = list(dict.fromkeys(relative(variable.path, root.path) for variable in variables))
    named = len(splits) > 1 and sum(map(len, splits.values())) == len(paths)
    if named and set.intersection(*map(set, splits.values())):
        raise Error(
            f"{root}: {listed(paths)} are named as splits, but are equally long, as columns are.",
            [*offers(root, [variables]), Offer("read them side by side", {"fields": paths})],
        )


def offers(root: Root, by_length: Iterable[list[Variable]]) -> list[Offer]:
    splits = _by_split(root, by_length)
    if len(splits) < 2:
        return []

    def offer(purpose: str, more: dict[str, dict[str, Any]]) -> Offer:
        def spec(name: str, variable: Variable) -> Any:
            own = more.get(name, {})
            own = own if all(name in other for other in splits.values()) else {"default": []}
            path = relative(variable.path, root.path)
            return {"path": path, **own} if own else path

        fields = {s: {name: spec(name, v) for name, v in own.items()} for s, own in splits.items()}
        return Offer(purpose, {"splits": {split: {"fields": f} for split, f in fields.items()}})

    labels = _labels(root, splits)
    named = [offer("read them as splits, with class names", labels)] if labels else []
    return [*named, offer("read them as splits", {})]


def _by_split(root: Root, by_length: Iterable[list[Variable]]) -> Splits:
    """A dataset that names no split goes with the only one that is as long as it is."""
    splits: Splits = {}
    for group in by_length:
        paths = {relative(variable.path, root.path): variable for variable in group}
        words = {path: set(map(str.lower, SPLIT_WORD.findall(path))) for path in paths}
        every, taken = set().union(*words.values()), set(splits)
        for path, variable in paths.items():
            if len(own := words[path] or every) == 1 and not own & taken:
                name = re.sub(r"[_/]{2,}", "_", SPLIT_WORD.sub("", path)).strip("_-/")
                splits.setdefault(min(own), {})[name or "value"] = variable
    return splits


def _labels(root: Root, splits: Splits) -> dict[str, dict[str, Any]]:
    """Where the file has one list of class names, and the splits one column that indexes it."""
    counts = {
        path: len(value)
        for path, value in (root.attributes or {}).items()
        if isinstance(value, list) and all(isinstance(item, str) for item in value)
    }
    for variable in root.variables.values():
        if variable.values.element.dtype == BYTES and len(variable.values.shape) == 1:
            counts[relative(variable.path, root.path)] = variable.values.shape[0]
    lists = [path for path in counts if _CLASSES.search(path) and not SPLIT_WORD.search(path)]
    if len(lists) != 1:
        return {}
    columns = [
        name
        for name in next(iter(splits.values()))
        if all(name in own and _indexes(own[name], counts[lists[0]]) for own in splits.values())
    ]
    return {columns[0]: {"names": lists[0]}} if len(columns) == 1 else {}


def _indexes(variable: Variable, count: int) -> bool:
    values = variable.values
    if values.element.held_as.kind not in "iu" or values.shape[1:] not in ((), (1,)):
        return False
    found = values.load(0, range(min(values.shape[0], 1 << 22)))
    return bool(((found >= 0) & (found < count)).all())
