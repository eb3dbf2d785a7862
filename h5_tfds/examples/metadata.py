"""What goes to `info.metadata`: attributes, scalars and side tables, as JSON values."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from h5_tfds.examples.schema import nest

VARIES = "$varies"
LEFT_OUT = "$left_out"


def relative(path: str, root: str) -> str:
    """A path as `fields` would spell it."""
    if path == root:
        return ""
    return path.removeprefix(root.rstrip("/") + "/")


def jsonable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu" or (value.dtype.kind == "f" and np.isfinite(value).all()):
            return value.tolist()
        value = value.tolist()
    if isinstance(value, list):
        return [jsonable(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, complex):
        return {"real": jsonable(value.real), "imag": jsonable(value.imag)}
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)  # JSON has no NaN.
    return value


def of_attribute(parts: Mapping[tuple[str, ...], Any]) -> Any:
    values = {
        name: f"(not read: {part})" if isinstance(part, str) else jsonable(part[0])
        for name, part in parts.items()
    }
    return values[()] if () in values else nest(values)


def merged(by_root: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """One value for each key where the roots agree, and one for each root where they do not."""
    by_key: dict[str, dict[str, Any]] = {}
    for label, entries in by_root.items():
        for key, value in entries.items():
            by_key.setdefault(key, {})[label] = value
    result = {}
    for key, values in by_key.items():
        first = next(iter(values.values()))
        result[key] = first if all(v == first for v in values.values()) else {VARIES: values}
    return result


def comparable(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The values without the names of the files that they came from."""
    return {
        key: json.dumps(list(v[VARIES].values()) if isinstance(v, dict) and VARIES in v else v)
        for key, v in metadata.items()
        if key != LEFT_OUT
    }
