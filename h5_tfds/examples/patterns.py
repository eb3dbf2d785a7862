"""From what users type as `files` to the files, in natural order."""

import glob
import os
import posixpath
import re
from typing import Any

from h5_tfds import locations
from h5_tfds.errors import Error, MissingFile, nearest
from h5_tfds.hdf5.tree import natural

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".hd5", ".h5ad", ".nc", ".nc4", ".mat", ".fast5",
            ".nxs", ".nwb", ".loom", ".jld", ".jld2", ".cxi")  # fmt: skip


def entries(files: Any, folder: str = "") -> list[str]:
    """Each path, folder or glob on its own, made absolute from `folder`."""
    if isinstance(files, list | tuple):
        return [entry for item in files for entry in entries(item, folder)]
    if not isinstance(files, str | os.PathLike) or not os.fspath(files).strip():
        raise Error(f"`files` must hold paths, not {locations.shown(files)}.")
    text = os.fspath(files)
    if not os.path.exists(os.path.join(folder, text)):
        text = text.strip().removeprefix("hdf5:")
    whole = locations.absolute(
        text if locations.is_remote(text) else os.path.join(folder, os.path.expanduser(text))
    )
    if locations.is_remote(text):
        parts = re.split(r",\s*(?=(?:hdf5:)?\w+://)", text)
    elif "," not in text or os.path.exists(whole) or _matches(whole):
        parts = [text]
    else:
        parts = [part.strip() for part in text.split(",") if part.strip()]
    return [whole] if parts == [text] else entries(parts, folder)


def as_listed(files: Any) -> list[str]:
    """In the order of the entries, and in natural order within a glob or a folder."""
    found = [url for entry in entries(files) for url in sorted(_expanded(entry), key=_order)]
    if not found:
        raise MissingFile("`files` is empty.")
    # One file that two entries spell differently is still one file.
    return list({_identity(url): url for url in found}.values())


def expand(files: Any) -> list[str]:
    return sorted(as_listed(files), key=_order)


def companions(files: Any, others: Any) -> dict[str, str]:
    """Two lists pair up as they are written; a glob or a folder pairs up in natural order."""
    order = as_listed if min(len(entries(files)), len(entries(others))) > 1 else expand
    mine, theirs = order(files), as_listed(others)
    if len(mine) != len(theirs):
        raise Error(
            f"There are {len(theirs)} companion files for {len(mine)} files, such as "
            f"{locations.public(theirs[0])}; they pair up one to one."
        )
    return dict(zip(mine, theirs))


def _order(url: str) -> Any:
    return natural(locations.public(url))


def _identity(url: str) -> str:
    return url if locations.is_remote(url) else os.path.normpath(url)


def _expanded(entry: str) -> list[str]:
    if locations.is_web(entry):
        return [entry]
    store = _store(entry)
    with locations.reaching(entry):
        if store.isfile(entry):
            return [entry]
        if store.isdir(entry):
            if found := [url for url in _listing(entry) if url.lower().endswith(SUFFIXES)]:
                return found
            raise MissingFile(
                f"{entry}: this folder holds no file that ends in {', '.join(SUFFIXES[:9])}. "
                f"Pass a glob, such as {posixpath.join(entry, '**', '*.h5')!r}."
            )
        if found := _matches(entry):
            return found
        folder, name = posixpath.split(entry)
        if glob.has_magic(entry):
            raise MissingFile(f"No file matches {name!r} in the folder {folder}.")
        if not store.isdir(folder):
            raise MissingFile(f"{entry}: there is no such file, nor the folder {folder}.")
        others = map(posixpath.basename, _listing(folder))
        raise MissingFile(f"{entry}: there is no such file. {nearest(name, others)}")


def _listing(folder: str) -> list[str]:
    if locations.is_remote(folder):
        urls = [
            f"{folder}/{n}" for n, i in locations.listing(folder).items() if i["type"] == "file"
        ]
    else:
        urls = [item.path for item in os.scandir(folder) if not item.is_dir()]
    return [url for url in urls if not posixpath.basename(url).startswith(".")]


def _matches(pattern: str) -> list[str]:
    # Folders that exist are taken literally, so that `run[1]/*.h5` works.
    folder, store = posixpath.dirname(pattern), _store(pattern)
    while glob.has_magic(folder) and not store.isdir(folder):
        folder = posixpath.dirname(folder)
    pattern = glob.escape(folder) + pattern[len(folder) :]
    if not locations.is_remote(pattern):
        return [path for path in glob.glob(pattern, recursive=True) if not store.isdir(path)]
    scheme, found = pattern.partition("://")[0], store.glob(pattern, detail=True)
    return [f"{scheme}://{p}" for p, i in found.items() if i["type"] == "file" and p[-1] != "/"]


def _store(url: str) -> Any:
    return locations.filesystem(url) if locations.is_remote(url) else os.path
