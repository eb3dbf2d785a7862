"""Where a build works out of sight, and how its result becomes visible all at once."""

import contextlib
import ctypes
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
from typing import Any

import xxhash

from h5_tfds import locations
from h5_tfds.errors import Error, MissingFile, StorageError
from h5_tfds.records import manifest
from h5_tfds.workers import Workers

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

    def publish(self, target: str, result: manifest.Manifest, documents: dict[str, bytes]) -> None:
        """`documents` are the files beside the shards. Readers go by the last two of them."""
        shards = [name for name in result.files if name not in documents]
        last = [manifest.INFO, "features.json"]
        order = [*shards, *(name for name in documents if name not in last), *last]
        for name, data in documents.items():
            self.put(f"dataset/{name}", data)
        before = sizes(target)
        with locations.reaching(target):
            if locations.is_remote(target):
                self._claim(target, result, before)
            elif not before:
                os.makedirs(os.path.dirname(target), exist_ok=True)
                return os.rename(self.url("dataset"), target)
            elif _exchanged(self.url("dataset"), target):
                return None
            # File by file. What is replaced holds the same examples, so readers see no change.
            move = self.store.cp_file if locations.is_remote(target) else os.replace

            def place(name: str) -> None:
                move(self.url(f"dataset/{name}"), f"{target}/{name}")

            def remove(name: str) -> None:
                with contextlib.suppress(FileNotFoundError):
                    self.store.rm_file(f"{target}/{name}")

            with Workers(16) as workers:
                workers.each(place, shards)
                for name in order[len(shards) :]:
                    place(name)
                workers.each(remove, [n for n in before.keys() - order if _is_shard(n, result)])

    def _claim(self, target: str, result: manifest.Manifest, before: dict[str, int]) -> None:
        """A store has no locks, but only one of two builds can create the manifest."""
        with contextlib.suppress(FileExistsError):
            if manifest.NAME not in before:
                return self.store.pipe_file(
                    f"{target}/{manifest.NAME}", result.dumps(), mode="create"
                )
        other = manifest.Manifest.read(target)
        if other and other.fingerprint != result.fingerprint:
            same = other.fields == result.fields and other.in_file_order == result.in_file_order
            if not same or manifest.value_changes(other.digests, result.digests):
                raise Error(f"{locations.public(target)}: another build has taken this version.")


def home(data_dir: str, target: str) -> str:
    return posixpath.join(data_dir, FOLDER, xxhash.xxh3_64_hexdigest(target.encode()))


def sizes(folder: str) -> dict[str, int]:
    """The entries of a folder; none if it is not there."""
    try:
        return {name: item["size"] for name, item in locations.listing(folder).items()}
    except MissingFile:
        return {}


def _is_shard(name: str, result: manifest.Manifest) -> bool:
    return name.startswith((f"{result.dataset}-", f"h5_tfds.{result.dataset}-"))


def _exchanged(one: str, other: str) -> bool:
    """Swaps two folders in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(swap) and swap(-100, os.fsencode(one), -100, os.fsencode(other), 2) == 0  # type: ignore[misc]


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
    while True:  # A build that ends removes the file and its folders, perhaps just now.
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
