"""What makes two builds the same dataset, and which names may be published."""

import ast
import inspect
import json
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any

import tensorflow_datasets as tfds
import xxhash

from h5_tfds import locations
from h5_tfds.errors import Error, Offer
from h5_tfds.examples import digest, patterns
from h5_tfds.examples.options import DESCRIPTIVE, Options, without_locations
from h5_tfds.examples.outline import Outline
from h5_tfds.hdf5.source import Source
from h5_tfds.records import manifest
from h5_tfds.records.manifest import Manifest


def check_name(name: str) -> None:
    plain = re.sub(r"[^a-z0-9]+", "_", tfds.core.naming.camelcase_to_snakecase(name)).strip("_")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,127}", name):
        better = plain if plain[:1].isalpha() else f"data_{plain}".strip("_")
        raise Error(
            f"TFDS could not load dataset_name={name!r} back: a name is up to 128 lower-case "
            "letters, digits and underscores, and starts with a letter.",
            [Offer("use the nearest such name", {"dataset_name": better[:128]})],
        )
    if name == "downloads" or name in tfds.list_builders(with_community_datasets=False):
        offer = Offer("use another", {"dataset_name": f"my_{name}"})
        raise Error(f"TFDS already uses the name {name!r}.", [offer])


def fingerprint(recipe: str, options: dict[str, Any], hook: str | None, outline: Outline) -> str:
    """Changes with any file or option, and with the features that this release derives."""
    files = [
        (locations.unsigned(s.url) if s.remote else os.path.realpath(s.url), s.size, s.stamp)
        for s in outline.sources
    ]
    splits = {
        split: [(locations.unsigned(s.source.url), s.root) for s in plan.segments]
        for split, plan in outline.plans.items()
    }
    described = {name: options[name] for name in DESCRIPTIVE if name in options}
    fields = [field.to_json() for field in outline.schema]
    parts = [manifest.FORMAT, recipe, _canonical(options), described, hook, files, splits, fields]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())


def _canonical(options: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(without_locations(options), sort_keys=True))


def stands_in(stored: Manifest, options: dict[str, Any], files_given: bool) -> bool:
    """Whether a build is what was asked for, though its files are not here to tell."""
    same_files = not files_given or options.get("files") == stored.options.get("files")
    return same_files and _canonical(options) == _canonical(stored.options)


def is_untouched(stored: Manifest, options: Options) -> bool:
    """Whether the options name no files but those of a build, and none of those has changed."""
    then = {Source(**source) for source in stored.sources}
    try:
        urls = {url for split in options.split_specs() for url in patterns.expand(split.files)}
        linked = {source.url for source in then} - set(map(locations.public, urls))
        return then == {now._replace(url=now.name) for now in map(Source.at, urls | linked)}
    except Error:
        return False


def hook_digest(function: Callable[..., Any]) -> str:
    """Of its code, whatever its comments and layout."""
    try:
        text = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, TypeError, SyntaxError):
        return "unknown"
    return xxhash.xxh3_64_hexdigest(text.encode())


def differences(folder: str, stored: Manifest, draft: Manifest, outline: Outline) -> list[str]:
    """How a build would differ from a stored one. Reads the files if they may have changed."""
    if stored.fingerprint != draft.fingerprint and not stored.published:
        return ["other files"]
    if stored.fingerprint == draft.fingerprint and all(s.stamp for s in outline.sources):
        return []
    options = [
        _canonical(side.options)
        | {k: side.options[k] for k in DESCRIPTIVE[2:] if k in side.options}
        for side in (stored, draft)
    ]
    found = manifest.changes("the", {"builder": stored.builder}, {"builder": draft.builder})
    found += manifest.changes("option", *options)
    if stored.hook != draft.hook and "unknown" not in (stored.hook, draft.hook):
        found.append("the code of `transform` has changed")
    features = [{field.key: str(field) for field in side.schema} for side in (stored, draft)]
    found += manifest.changes("feature", *features)
    metadata = manifest.read_json(f"{folder}/metadata.json") or {}
    found += manifest.metadata_changes(metadata, outline.metadata)
    return found or manifest.value_changes(stored.digests, digest.of_plans(outline.plans))


def conflict(name: str, version: str, found: list[str]) -> Error:
    major, minor, _ = map(int, version.split("."))
    breaking = any(line.startswith("feature") for line in found)
    following = f"{major + 1}.0.0" if breaking else f"{major}.{minor + 1}.0"
    lines = "".join(f"\n  {line}" for line in found[:20])
    return Error(
        f"{name}:{version} is published, and a published version never changes. This build "
        f"differs from it:{lines}",
        [Offer("publish it as a new version", {"version": following})],
    )
