"""Where a build works out of sight, and the lock that keeps other builds out."""

import contextlib
import dataclasses
import errno
import fcntl
import glob
import json
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from h5_tfds import locations
from h5_tfds.errors import Error, MissingFile, StorageError
from h5_tfds.records import manifest

FOLDER, LOCK, MARKER, FAILURE = ".h5_tfds", "lock", "build.json", "failure.json"
PARTS = ("dataset", "receipts", "spill", "partial")


@dataclasses.dataclass(frozen=True)
class Staging:
    """One attempt's folder. Builds that would write the same bytes share it, and so resume."""

    home: str  # Holds the lock and the attempts of one name, config and version.
    key: str

    @classmethod
    def of(cls, data_dir: str, target: str, key: str) -> "Staging":
        return cls(home(data_dir, target), key)

    @property
    def store(self) -> Any:
        return locations.filesystem(self.home)

    def url(self, name: str = "") -> str:
        return posixpath.join(self.home, self.key, name).rstrip("/")

    def begin(self, target: str, alone: bool) -> None:
        if not locations.is_remote(self.home):
            with locations.reaching(self.home):
                if alone:  # Else another build may be writing there.
                    shutil.rmtree(self.url("partial"), ignore_errors=True)
                for folder in PARTS:
                    os.makedirs(self.url(folder), exist_ok=True)
        self.put(MARKER, json.dumps({"format": manifest.FORMAT, "target": target}).encode())

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[str]:
        """A local path whose content takes the name only if it is written to the end."""
        remote = locations.is_remote(self.home)
        path = os.path.join(
            tempfile.gettempdir() if remote else self.url("partial"), uuid.uuid4().hex
        )
        try:
            with locations.reaching(path if remote else self.url(name)):
                if remote:  # The temporary folder is shared with other users.
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
                yield path
            with locations.reaching(self.url(name)):
                (self.store.put_file if remote else os.replace)(path, self.url(name))
        except MissingFile as error:
            hint = "Does the bucket exist?" if remote else "Does this worker see the data_dir?"
            raise StorageError(f"{error} {hint}") from None
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)

    def put(self, name: str, data: bytes) -> None:
        with self.writing(name) as path, open(path, "wb") as file:
            file.write(data)

    def sizes(self, folder: str) -> dict[str, int]:
        return sizes(self.url(folder))

    def written(self) -> dict[str, int]:
        """The size of each file that tasks have finished."""
        return self.sizes("dataset") | self.sizes("spill")

    def list_pile(self, pile: str, files: list[str]) -> None:
        """Stores which spill files make a pile, so that tasks need not each carry the list."""
        self.put(f"spill/{pile}.json", json.dumps({"files": files}).encode())

    def pile(self, pile: str) -> list[str]:
        with locations.reaching(url := self.url(f"spill/{pile}.json")):
            return [
                self.url(f"spill/{name}") for name in json.loads(self.store.cat_file(url))["files"]
            ]

    def remove_spilled(self, files: Iterable[str]) -> None:
        """On a disk. What cannot be removed now goes with the rest."""
        for name in files:
            with contextlib.suppress(OSError):
                os.remove(self.url(f"spill/{name}"))

    def discard(self, everything: bool = False) -> None:
        with contextlib.suppress(Error), locations.reaching(self.home):
            if not locations.is_remote(self.home):
                for key in os.listdir(self.home) if everything else [self.key]:
                    shutil.rmtree(os.path.join(self.home, key), ignore_errors=True)
            else:
                self.store.rm(glob.escape(self.url()), recursive=True)


def home(data_dir: str, target: str) -> str:
    return posixpath.join(data_dir, FOLDER, xxhash.xxh3_64_hexdigest(target.encode()))


def sizes(folder: str) -> dict[str, int]:
    """The entries of a folder; none if it is not there."""
    try:
        return {name: item["size"] for name, item in locations.listing(folder).items()}
    except MissingFile:
        return {}


@contextlib.contextmanager
def locked(folder: str, wait: bool = True) -> Iterator[bool | None]:
    """Keeps other builds of one dataset out. False: one is running. None: there are no locks."""
    if locations.is_remote(folder):
        yield None
        return
    path = os.path.join(folder, LOCK)
    with locations.reaching(folder):
        descriptor, held = _lock(path, wait)
    try:
        yield held
    finally:
        if held is not False:
            with contextlib.suppress(OSError):
                os.remove(path)
                os.rmdir(folder)
                os.rmdir(os.path.dirname(folder))
        os.close(descriptor)


def _lock(path: str, wait: bool) -> tuple[int, bool | None]:
    for _ in range(1000):  # A build that ends removes the file and its folders, perhaps just now.
        with contextlib.suppress(FileNotFoundError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                return descriptor, False if error.errno == errno.EAGAIN else None
            if os.fstat(descriptor).st_nlink:
                return descriptor, True
            os.close(descriptor)
    found = next(filter(os.path.lexists, Path(path).parents))
    if not found.exists():
        raise StorageError(f"{found} is a link to {found.readlink()}, which is missing.")
    raise StorageError(f"No folder can be made in {found}.")
