"""`h5-tfds catalog`."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from h5_tfds.catalog import checks, entries, prune
from h5_tfds.catalog.entries import Catalog
from h5_tfds.cli.output import say, say_json, say_table
from h5_tfds.errors import Error, size_text


def run(args: argparse.Namespace) -> int | None:
    return globals()[f"_{args.action}"](args)


def _report(problems: dict[str, str]) -> None:
    for path, why in sorted(problems.items()):
        say(f"Skipped {path}: {why}", sys.stderr)


def _list(args: argparse.Namespace) -> None:
    catalog = Catalog.read(args.data_dir)
    query = " ".join([*args.words, args.search])
    found = [entry.summary for entry in catalog.entries if entry.matches(query)]
    if args.json:
        return say_json({"datasets": found, "problems": catalog.problems})
    rows = [
        (
            f"{one['name']}:{one['version']}",
            f"{sum(one['splits'].values()):,}",
            size_text(one["bytes"]),
            one["description"].strip().partition("\n")[0][:70],
        )
        for one in found
    ]
    nothing = f"No dataset matches {query.strip()!r}." if catalog.entries else "No datasets."
    say_table([("DATASET", "EXAMPLES", "SIZE", "DESCRIPTION"), *rows] if rows else [[nothing]])
    _report(catalog.problems)


def _show(args: argparse.Namespace) -> None:
    entry = entries.latest(args.data_dir, args.dataset)
    details = entry.details()
    details["versions"] = [other.version for other in entries.versions(args.data_dir, entry.name)]
    if args.json:
        return say_json(details)
    say(f"{entry.reference}\n{details['description']}".strip())
    order = {True: "as in the files", False: "shuffled", None: ""}[details.get("in_file_order")]
    about = {name: details[name] for name in ("load", "created", "license", "homepage", "citation")}
    about |= {
        "versions": ", ".join(details["versions"]),
        "size": size_text(details["bytes"]),
        "order": order,
    }
    schema = entry.manifest.schema if entry.manifest else ()
    names = {field.key: field.names for field in schema if field.kind == "label"}
    sections: dict[str, list[Any]] = {
        "About": [row for row in about.items() if row[1]],
        "Examples": [(split, f"{count:,}") for split, count in details["splits"].items()],
        "Features": [
            (k, kind, details.get("docs", {}).get(k, "")) for k, kind in details["features"].items()
        ],
        **{
            f"Statistics of {split}": [
                (key, _statistics(found, names.get(key, ()))) for key, found in features.items()
            ]
            for split, features in details.get("statistics", {}).items()
        },
        "Sources": [
            (s["url"], size_text(s["size"]), " ".join(s["digests"].values()))
            for s in details.get("sources", [])[:20]
        ],
        "Options": [
            (key, f"seed {value}" if key == "preshuffle" else value)
            for key, value in details.get("options", {}).items()
        ],
        "Metadata": [(key, f"{value}"[:100]) for key, value in details["metadata"].items()][:40],
    }
    for title, rows in sections.items():
        if rows:
            say(f"\n{title}")
            say_table(rows, "  ")


def _statistics(found: dict[str, Any], names: tuple[str, ...]) -> str:
    numbers = (
        (name, found[name]) for name in ("min", "max", "mean", "std", "nan") if name in found
    )
    parts = [
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in numbers
    ]
    known = {str(number): name for number, name in enumerate(names)}
    classes = [f"{known.get(key, key)}: {n}" for key, n in found.get("classes", {}).items()]
    parts += [f"classes {{{', '.join(classes)}}}"] if 0 < len(classes) <= 12 else []
    return ", ".join(parts) + " (from a sample)" * found["sampled"]


def _diff(args: argparse.Namespace) -> None:
    names = args.datasets
    if len(names) == 3:
        names = [f"{names[0]}:{version}" for version in names[1:]]
    if len(names) != 2:
        raise Error("Name two versions: NAME:OLD NAME:NEW, or NAME OLD NEW.")
    old, new = (entries.latest(args.data_dir, name) for name in names)
    lines = checks.diff(old, new)
    if args.json:
        return say_json({"old": old.reference, "new": new.reference, "differences": lines})
    say(f"{old.reference} -> {new.reference}")
    say_table(([line] for line in lines or ["No differences."]), "  ")


def _verify(args: argparse.Namespace) -> int:
    results: dict[str, list[str] | None] = {}
    if args.dataset:
        found = entries.versions(args.data_dir, args.dataset)
    else:
        catalog = Catalog.read(args.data_dir)
        found = catalog.entries
        results |= {
            path: [why] if entries.is_version(path) else None
            for path, why in catalog.problems.items()
        }
    for entry in found:
        stored = entry.manifest
        results[entry.reference] = checks.verify(entry, stored, args.sources) if stored else None
    if args.json:
        say_json(results)
    for name, problems in () if args.json else results.items():
        verdict = "FAILED" if problems else "ok"
        say(f"{name}: {'not checked: h5_tfds did not write it' if problems is None else verdict}")
        say_table(([problem] for problem in problems or ()), "  ")
    return int(any(results.values()))


def _prune(args: argparse.Namespace) -> None:
    found = prune.prune(args.data_dir, args.delete)
    if args.json:
        return say_json({"deleted": args.delete, "leftovers": list(map(dataclasses.asdict, found))})
    say_table((one.path, size_text(one.bytes), one.reason) for one in found)
    total = size_text(sum(one.bytes for one in found))
    outcome = f"Deleted {total}." if args.delete else f"To delete these {total}, add --delete."
    say(outcome if found else "Nothing to prune.")


def _site(args: argparse.Namespace) -> None:
    from h5_tfds.catalog import site

    problems, index = (
        site.write(Catalog.read(args.data_dir), Path(args.out)),
        Path(args.out, "index.html"),
    )
    if args.json:
        return say_json({"index": str(index), "problems": problems})
    _report(problems)
    say(f"Wrote {index}")
