"""The catalog as static pages that work offline."""

import json
import re
from pathlib import Path
from typing import Any

import jinja2
import xxhash

from h5_tfds import locations
from h5_tfds.catalog import croissant
from h5_tfds.catalog.entries import DAMAGE, Catalog, Entry
from h5_tfds.errors import size_text
from h5_tfds.records import manifest


def write(catalog: Catalog, out: Path) -> dict[str, str]:
    """Writes the pages. Returns, by path, why some entries have none."""
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("h5_tfds.catalog"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"size": size_text, "number": _number, "page": _page, "brief": _brief}
    problems, shown = dict(catalog.problems), {}
    by_name: dict[str, list[Entry]] = {}
    for entry in catalog.entries:
        by_name.setdefault(entry.name, []).append(entry)
    with locations.reaching(str(out)):
        (out / "datasets").mkdir(parents=True, exist_ok=True)
        for entry in catalog.entries:
            try:
                details = entry.details()
                features = _features(entry, details)
                html = pages.get_template("dataset.html").render(
                    entry=entry, details=details, features=features, versions=by_name[entry.name]
                )
                described = json.dumps(croissant.describe(entry, details), indent=1)
            except (*DAMAGE, jinja2.TemplateError, ArithmeticError) as error:
                problems[entry.path] = f"its description is damaged ({error})"
                continue
            (out / f"datasets/{_page(entry)}.html").write_text(html, "utf-8", "replace")
            (out / f"datasets/{_page(entry)}.jsonld").write_text(described, "utf-8")
            pictured = next((f for f in features if f["images"]), None)
            cover = pictured or next((f for f in features if f["curves"]), None)
            cover = cover or next((f for f in features if f["histogram"]), None)
            shown[entry.name] = {
                "entry": entry,
                "cover": cover,
                "versions": len(by_name[entry.name]),
            }
        index = pages.get_template("index.html").render(
            datasets=list(shown.values()),
            problems=problems,
            data_dir=locations.public(catalog.data_dir),
        )
        (out / "index.html").write_text(index, "utf-8", "replace")
    return problems


def _page(entry: Entry) -> str:
    """A file name that is safe, whatever the entry's folders are called."""
    name = entry.path.replace("/", "-")
    if re.fullmatch(r"[a-z0-9_]+(/[a-z0-9_]+)?", entry.name) and len(name) < 200:
        return name
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:100]
    return f"{safe}-{xxhash.xxh3_64_hexdigest(entry.path.encode(errors='replace'))}"


def _number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 400 else f"{text[:400]}…"


def _features(entry: Entry, details: dict[str, Any]) -> list[dict[str, Any]]:
    splits = details.get("statistics", {})
    split = "train" if "train" in splits else next(iter(splits), None)
    previews = entry.document(manifest.STATISTICS).get("previews", {})
    fields = {field.key: field for field in entry.manifest.schema} if entry.manifest else {}
    features = []
    for key, kind in details["features"].items():
        found, preview, field = (
            splits.get(split, {}).get(key, {}),
            previews.get(key, {}),
            fields.get(key),
        )
        names = dict(enumerate(field.names)) if field and field.kind == "label" else {}
        if field and field.dtype == bool:
            names = {0: "false", 1: "true"}
        counts = {int(value): count for value, count in found.get("classes", {}).items()}
        bins = found.get("histogram", [])
        if len(counts) > 12 and not names:  # Too many to be classes.
            low, width = min(counts), (max(counts) - min(counts)) // 24 + 1
            bins = [
                sum(counts.get(v, 0) for v in range(a, a + width))
                for a in range(low, max(counts) + 1, width)
            ]
            counts = {}
        largest = sorted(sorted(counts, key=lambda value: -counts[value])[:12])
        features.append(
            {
                "key": key,
                "kind": kind,
                "doc": field.doc if field else "",
                "split": split,
                "statistics": found,
                "histogram": [round(40 * count / max(1, *bins), 1) for count in bins],
                "classes": [
                    (names.get(v, v), counts[v], 100 * counts[v] / max(counts.values()))
                    for v in largest
                ],
                "more_classes": len(counts) - len(largest),
                "images": preview.get("images", []),
                "texts": preview.get("texts", []),
                "curves": _polylines(preview.get("curves", [])),
            }
        )
    return features


def _polylines(curves: list[list[float | None]]) -> list[str]:
    """Points within a box of 240 by 60."""
    values = [value for curve in curves for value in curve if value is not None]
    if not values:
        return []
    low, span = min(values), (max(values) - min(values)) or 1
    return [
        " ".join(
            f"{240 * i / max(1, len(curve) - 1):.1f},{58 - 56 * (value - low) / span:.1f}"
            for i, value in enumerate(curve)
            if value is not None
        )
        for curve in curves
    ]
