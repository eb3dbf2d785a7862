"""Finding the datasets in a data_dir, and what is known about each."""

import dataclasses
import functools
import os
import posixpath
import re
from typing import Any

from h5_tfds import locations
from h5_tfds.errors import Error, nearest
from h5_tfds.hdf5.tree import natural
from h5_tfds.records import manifest
from h5_tfds.records.manifest import Manifest
from h5_tfds.workers import Workers

# Reading JSON that others wrote: any of these means that it is not what it should be.
DAMAGE = (Error, KeyError, TypeError, AttributeError, IndexError, ValueError)


@dataclasses.dataclass(frozen=True)
class Entry:
    data_dir: str
    path: str  # name/version or name/config/version.
    info: dict[str, Any]
    manifest: Manifest | None  # None: stock TFDS prepared it.

    @property
    def folder(self) -> str:
        return f"{self.data_dir}/{self.path}"

    @property
    def name(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def version(self) -> str:
        return posixpath.basename(self.path)

    @property
    def reference(self) -> str:
        return f"{self.name}:{self.version}"

    def document(self, name: str) -> dict[str, Any]:
        return manifest.read_json(f"{self.folder}/{name}") or {}

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        splits = self.info.get("splits", [])
        if self.manifest:
            features = {field.key: str(field) for field in self.manifest.schema}
        else:
            features = _stock_features(self.document(manifest.FEATURES), "")
        return {
            "name": self.name,
            "version": self.version,
            "description": str(self.info.get("description", "")),
            "splits": {str(s["name"]): sum(map(int, s.get("shardLengths", []))) for s in splits},
            "bytes": sum(int(split.get("numBytes", 0)) for split in splits),
            "features": features,
            "published": self.manifest.published if self.manifest else None,
            "created": self.manifest.created if self.manifest else None,
        }

    def details(self) -> dict[str, Any]:
        stored, formats = self.manifest, [self.info.get("fileFormat", "tfrecord")]
        formats += self.info.get("alternativeFileFormats", [])
        call = "load" if "tfrecord" in formats else "data_source"
        data_dir = locations.public(self.data_dir)
        found = self.summary | {
            "load": f"tfds.{call}({self.reference!r}, data_dir={data_dir!r})",
            "file_formats": formats,
            "homepage": next(iter(self.info.get("location", {}).get("urls", [])), ""),
            "license": self.info.get("redistributionInfo", {}).get("license", ""),
            "citation": self.info.get("citation", ""),
            "metadata": self.document("metadata.json"),
        }
        if not stored:
            return found
        digests: dict[str, dict[str, str]] = {}
        for split, files in stored.digests.items():
            for url, digest in files.items():
                digests.setdefault(url, {})[split] = digest
        return found | {
            "docs": {field.key: field.doc for field in stored.schema if field.doc},
            "in_file_order": stored.in_file_order,
            "builder": stored.builder,
            "options": stored.options,
            "sources": [
                {"url": s["url"], "size": s["size"], "digests": digests.get(s["url"], {})}
                for s in stored.sources
            ],
            "statistics": self.document(manifest.STATISTICS).get("splits", {}),
        }

    def matches(self, query: str) -> bool:
        return all(word in self.search_text for word in query.lower().split())

    @property
    def search_text(self) -> str:
        found = self.summary
        schema = self.manifest.schema if self.manifest else ()
        classes = (name for field in schema for name in field.names[:1000])
        return " ".join(
            [self.reference, found["description"], *found["features"], *classes]
        ).lower()


def _stock_features(feature: dict[str, Any], key: str) -> dict[str, str]:
    if "sequence" in feature:
        inner = _stock_features(feature["sequence"]["feature"], key)
        return {name: f"Sequence of {kind}" for name, kind in inner.items()}
    if "featuresDict" not in feature:
        kind = str(feature.get("pythonClassName", "")).rpartition(".")[2]
        return {key: f"{kind} {feature.get('tensor', {}).get('dtype', '')}".strip()} if key else {}
    members = sorted(feature["featuresDict"].get("features", {}).items())
    found = (_stock_features(member, posixpath.join(key, name)) for name, member in members)
    return {name: kind for part in found for name, kind in part.items()}


@dataclasses.dataclass(frozen=True)
class Catalog:
    data_dir: str
    entries: list[Entry]
    problems: dict[str, str]  # By path: why it is no dataset.

    @classmethod
    def read(cls, data_dir: Any, only: str | None = None) -> "Catalog":
        """`only` is a dataset's name, which spares reading the others."""
        catalog = cls(locations.absolute(data_dir), [], {})
        names = children(catalog.data_dir)
        if only is not None and only not in names:
            raise Error(
                f"{locations.public(catalog.data_dir)} has no dataset {only!r}. "
                + nearest(only, names)
            )
        tops = [
            (n, is_folder)
            for n, is_folder in names.items()
            if only in (None, n) and n != "downloads"
        ]
        with Workers(16 if locations.is_remote(catalog.data_dir) else 1) as workers:
            workers.each(lambda top: catalog._visit(*top), tops)
        catalog.entries.sort(key=lambda entry: (natural(entry.name), natural(entry.version)))
        return catalog

    def _visit(self, path: str, is_folder: bool) -> None:
        try:
            if is_folder and is_version(path):
                return self.entries.append(self._entry(path))
            inside = (
                children(f"{self.data_dir}/{path}") if is_folder and path.count("/") < 2 else {}
            )
            if not any(inside.values()):
                raise Error("this is not a TFDS dataset")
        except DAMAGE as error:
            cause = error if isinstance(error, Error) else f"its description is damaged ({error!r})"
            self.problems[path] = str(cause)
            return
        for name, is_folder in inside.items():
            self._visit(f"{path}/{name}", is_folder)

    def _entry(self, path: str) -> Entry:
        folder = f"{self.data_dir}/{path}"
        if (info := manifest.read_json(f"{folder}/{manifest.INFO}")) is None:
            raise Error(f"it has no {manifest.INFO}, so it is incomplete or damaged")
        entry = Entry(self.data_dir, path, info, Manifest.read(folder))
        if not entry.summary["splits"]:
            raise Error(f"its {manifest.INFO} lists no splits")
        return entry


def is_version(path: str) -> bool:
    return bool(re.search(r"/\d+\.\d+\.\d+$", path))


def children(folder: str) -> dict[str, bool]:
    """Whether each visible entry is a folder."""
    return {
        name: item["type"] == "directory"
        or bool(item.get("islink") and os.path.isdir(item["name"]))
        for name, item in sorted(locations.listing(folder).items())
        if not name.startswith(".")
    }


def versions(data_dir: Any, reference: str) -> list[Entry]:
    """What `name`, `name:version` or `name/config:version` stands for, oldest first."""
    name, _, version = reference.partition(":")
    catalog = Catalog.read(data_dir, name.partition("/")[0])
    named = [e for e in catalog.entries if e.name == name]
    named = named or [e for e in catalog.entries if e.name.startswith(f"{name}/")]
    if found := [entry for entry in named if version in ("", entry.version)]:
        return found
    for path, why in catalog.problems.items():
        if path.startswith(name) and path.endswith(version):
            raise Error(f"{path}: {why}")
    raise Error(
        f"There is no {reference}. {nearest(reference, (e.reference for e in catalog.entries))}"
    )


def latest(data_dir: Any, reference: str) -> Entry:
    found = versions(data_dir, reference)
    if len(names := list(dict.fromkeys(entry.name for entry in found))) > 1:
        raise Error(f"{reference} has several configs. {nearest('', names)}")
    return found[-1]
