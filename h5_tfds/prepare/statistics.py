"""Per-feature statistics and previews, gathered block by block while shards are written."""

import base64
import collections
import io
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from h5_tfds.examples.metadata import jsonable
from h5_tfds.examples.schema import Block, Field, Schema
from h5_tfds.hdf5.types import BYTES

Summary = dict[str, dict[str, Any]]  # By feature. Plain JSON, since it travels in receipts.

_LARGE = 256  # Of features with more elements than this, only a sample counts...
_SAMPLE = 1 << 12  # ...of this many in each block.
_MOST_CLASSES = 256
_HISTOGRAM_SAMPLE = 1024
_PREVIEWS = 6


def of_block(schema: Schema, block: Block, total: int) -> Summary:
    """`total` is the number of examples in the split, over which the histogram's sample spreads."""
    if not len(block.rows):
        return {}
    share = math.ceil(_HISTOGRAM_SAMPLE * len(block.rows) / total)
    with np.errstate(all="ignore"):
        return {
            field.key: _of_column(field, block.columns[field.name], share)
            for field in schema
            if field.dtype != BYTES
        }


def _arrays(column: np.ndarray) -> list[np.ndarray]:
    if column.dtype != BYTES:
        return [column]
    return [array for item in column.flat for array in _arrays(item)]


def _every(size: int, wanted: int) -> int:
    """A stride that shares no factor with `size`, so that it visits every channel."""
    step = max(1, size // wanted)
    while math.gcd(step, size) > 1:
        step += 1
    return step


def _ends(values: np.ndarray) -> tuple[Any, Any]:
    return (values.min(), values.max()) if len(values) else (0, 0)


def _of_column(field: Field, column: np.ndarray, share: int) -> dict[str, Any]:
    arrays = _arrays(column) or [np.empty(0, field.dtype)]
    size = sum(array.size for array in arrays)
    large = size > _LARGE * len(column) and len(field.shape) > field.steps and size > 32 * _SAMPLE
    parts = [
        a.ravel()[:: _every(a.size, 1 + a.size * _SAMPLE // size) if large else 1] for a in arrays
    ]
    values = np.concatenate(parts) if len(parts) > 1 or large else parts[0]
    values = abs(values) if values.dtype.kind == "c" else values
    found: dict[str, Any] = {"sampled": large, "nan": 0, "infinite": 0}
    low, high = _ends(values)
    if not (np.isfinite(low) and np.isfinite(high)):
        found["nan"], found["infinite"] = int(np.isnan(values).sum()), int(np.isinf(values).sum())
        values = values[np.isfinite(values)]
        low, high = _ends(values)
    if not len(values):
        return found | {"count": 0}
    mean = values.mean(dtype=np.float64)
    deviations = np.subtract(values, mean, dtype=np.float64)
    found |= {"count": len(values), "min": low.item(), "max": high.item(), "mean": float(mean)}
    found["squares"] = float(np.einsum("i,i", deviations, deviations))
    found["sample"] = values[:: _every(len(values), share)][: 2 * share].astype(float).tolist()
    single = all(size == 1 for size in field.shape[field.steps :])
    countable = values.dtype.kind in "biu" and single and int(high) - int(low) < _MOST_CLASSES
    if field.kind == "label" or countable:
        counts = np.bincount(
            (values - low if values.itemsize == 8 else values.astype(int) - int(low)).astype(int)
        )
        found["classes"] = {
            str(int(low) + i): int(counts[i]) for i in np.flatnonzero(counts).tolist()
        }
        found["changes"] = int(np.count_nonzero(values[1:] != values[:-1]))
    return found


def merge(summaries: Iterable[Summary], schema: Schema) -> Summary:
    labels = {field.key for field in schema if field.kind == "label"}
    total: Summary = {}
    for summary in summaries:
        for key, part in summary.items():
            total[key] = _merged(total[key], part, key in labels) if key in total else part
    return total


def _merged(a: dict[str, Any], b: dict[str, Any], is_label: bool) -> dict[str, Any]:
    both = {key: a[key] + b[key] for key in ("count", "nan", "infinite")}
    both["sampled"] = a["sampled"] or b["sampled"]
    if not (a["count"] and b["count"]):
        return (a if a["count"] else b) | both
    shift = b["mean"] - a["mean"]
    both["min"], both["max"] = min(a["min"], b["min"]), max(a["max"], b["max"])
    both["mean"] = a["mean"] + shift * b["count"] / both["count"]
    between = shift * shift * a["count"] * b["count"] / both["count"]
    both["squares"] = a["squares"] + b["squares"] + between
    both["sample"] = a["sample"]
    both["sample"] += b["sample"]
    if (
        "classes" in a
        and "classes" in b
        and (is_label or both["max"] - both["min"] < _MOST_CLASSES)
    ):
        both["classes"] = collections.Counter(a["classes"]) + collections.Counter(b["classes"])
        both["changes"] = a["changes"] + b["changes"]
    return both


def finished(summary: Summary) -> Summary:
    result = {}
    for key, found in summary.items():
        own = result[key] = {name: found[name] for name in ("count", "nan", "infinite", "sampled")}
        if found["count"]:
            numbers = {name: found[name] for name in ("min", "max", "mean")}
            numbers["std"] = math.sqrt(found["squares"] / found["count"])
            own |= {name: jsonable(value) for name, value in numbers.items()}
            if "classes" in found:
                own["classes"] = dict(
                    sorted(found["classes"].items(), key=lambda pair: int(pair[0]))
                )
            else:
                own["histogram"] = _histogram(found)
    return result


def _histogram(found: dict[str, Any]) -> list[int]:
    """Of the sample, in 24 equal bins from the least to the greatest value."""
    low, high = found["min"] / 2, found["max"] / 2  # Halved, so that their distance is finite.
    shares = (np.array(found["sample"]) / 2 - low) / ((high - low) or 1)
    return np.bincount(np.clip(shares * 24, 0, 23).astype(int), minlength=24).tolist()


def sorted_labels(schema: Schema, summary: Summary) -> list[str]:
    """The features that look like labels, and that come in one run for each class."""
    return [
        field.key
        for field in schema
        if (field.kind == "label" or re.search(r"label|class|target|(^|_)y$", field.key, re.I))
        and not field.steps
        and (classes := len((found := summary.get(field.key, {})).get("classes", ()))) > 1
        and found["changes"] < classes <= found["count"] / 4
    ]


def previews(schema: Schema, block: Block) -> dict[str, Any]:
    """A few small images, curves or texts for each feature that has any to show."""
    with np.errstate(all="ignore"):
        found = {field.key: _preview(field, block.columns[field.name]) for field in schema[:200]}
    return {key: preview for key, preview in found.items() if preview}


def _preview(field: Field, column: np.ndarray) -> dict[str, Any] | None:
    if not len(column) or field.ragged or field.kind == "label":
        return None
    rank = len(field.shape)
    pictured = field.kind in ("image", "encoded")
    in_a_list = len(field.as_stored().shape) > 0 if pictured else field.steps and rank > 2
    pool = column[0] if in_a_list else column
    items = [pool[i] for i in np.linspace(0, len(pool) - 1, min(len(pool), _PREVIEWS), dtype=int)]
    if not items or not np.size(items[0]):
        return None
    if field.kind == "encoded":
        return {"images": [_thumbnail(item) for item in items]}
    if field.dtype == BYTES:
        texts = (np.asarray(item, BYTES).flat[0][:120] for item in items if np.size(item))
        return {"texts": list(dict.fromkeys(text.decode(errors="replace") for text in texts))}
    shape = items[0].shape
    if pictured or (not (field.steps and rank == 2) and sum(size >= 16 for size in shape) >= 2):
        return {"images": [_thumbnail(item) for item in items if item.size]}
    if not shape or shape[0] < 8 or field.dtype == bool:
        return None
    lines = items[0].reshape(shape[0], -1).T[:_PREVIEWS] if len(shape) > 1 else items
    points = (np.real(line[:: math.ceil(len(line) / 96) or 1]).astype(float) for line in lines)
    return {
        "curves": [[float(f"{v:.5g}") if math.isfinite(v) else None for v in p] for p in points]
    }


def _thumbnail(item: Any) -> str:
    from PIL import Image

    if isinstance(item, bytes):
        image: Any = Image.open(io.BytesIO(item))
    else:
        while item.ndim > 2 and not (item.ndim == 3 and item.shape[-1] in (3, 4)):
            axis = int(np.argmin(item.shape))
            item = item.take(item.shape[axis] // 2, axis)
        item = item[:: len(item) // 256 + 1, :: item.shape[1] // 256 + 1]
        if item.dtype != np.uint8:
            item = np.nan_to_num(np.real(item).astype(float), posinf=0, neginf=0)
            item = np.nan_to_num((item - item.min()) / np.ptp(item) * 255).astype(np.uint8)
        image = Image.fromarray(np.ascontiguousarray(item))
    image = image.convert("RGB")
    image.thumbnail((112, 112))
    image.save(file := io.BytesIO(), "JPEG", quality=88)
    return base64.b64encode(file.getvalue()).decode()
