"""How a staged dataset becomes visible, all at once."""

import contextlib
import ctypes
import errno
import os
import shutil

from h5_tfds import locations
from h5_tfds.errors import Error, StorageError
from h5_tfds.prepare.staging import FOLDER, Staging, sizes
from h5_tfds.prepare.tasks import checksum
from h5_tfds.records import manifest
from h5_tfds.records.manifest import Manifest
from h5_tfds.workers import Workers

# Placed last, in this order: a new dataset is not seen before the last of them, and an earlier one
# is not seen as replaced before its manifest is.
_LAST = (manifest.INFO, manifest.NAME, manifest.FEATURES)


def publish(staging: Staging, target: str, result: Manifest, documents: dict[str, bytes]) -> None:
    """`documents` are the files beside the shards."""
    for name, data in documents.items():
        staging.put(f"dataset/{name}", data)
    with locations.reaching(target):
        move = _to_store if locations.is_remote(target) else _to_disk
        move(staging.url("dataset"), target, result)


def stored(folder: str) -> Manifest | None:
    """The manifest of a dataset that has been published to the end."""
    return Manifest.read(folder) if sizes(folder).keys() >= set(_LAST) else None


def _to_disk(staged: str, target: str, result: Manifest) -> None:
    parent, version = os.path.split(target)
    os.makedirs(parent, exist_ok=True)
    try:
        _rename(staged, target, result)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A link within the data_dir leads to another disk.
        beside = os.path.join(parent, f"{FOLDER}.{version}")
        shutil.rmtree(beside, ignore_errors=True)
        try:
            _rename(shutil.copytree(staged, beside), target, result)
        finally:
            shutil.rmtree(beside, ignore_errors=True)


def _rename(staged: str, target: str, result: Manifest) -> None:
    if not sizes(target):
        os.rename(staged, target)
    elif not _exchanged(staged, target):
        _file_by_file(staged, target, result)


def _exchanged(one: str, other: str) -> bool:
    """Swaps two folders in one step, where the system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(swap) and swap(-100, os.fsencode(one), -100, os.fsencode(other), 2) == 0  # type: ignore[misc]


def _to_store(staged: str, target: str, result: Manifest) -> None:
    """Another build may place other shards of the same examples. The last to end mends a mix."""
    _claim(target, result)
    for _ in range(4):
        _file_by_file(staged, target, result)
        if _is_whole(target):
            return
    raise Error(f"{target} keeps changing. Once no other build writes there, overwrite it.")


def _claim(target: str, result: Manifest) -> None:
    """A store has no locks, but only one of two builds can create the manifest."""
    with contextlib.suppress(FileExistsError):
        if manifest.NAME not in sizes(target):
            url = f"{target}/{manifest.NAME}"
            return locations.filesystem(url).pipe_file(url, result.dumps(), mode="create")
    other = Manifest.read(target)
    if other and other.fingerprint != result.fingerprint:
        same = other.fields == result.fields and other.in_file_order == result.in_file_order
        if same and not manifest.value_changes(other.digests, result.digests):
            return
        if stored(target):
            raise Error(f"{target}: another build has taken this version.")
        raise StorageError(
            f"{target} is held by an unfinished build of other files or options. If that build "
            "has stopped for good, delete this folder and run this one again."
        )


def _file_by_file(staged: str, target: str, result: Manifest) -> None:
    """What is replaced holds the same examples, so readers see no change."""
    store, earlier = locations.filesystem(target), stored(target)
    move = store.cp_file if locations.is_remote(target) else os.replace

    def place(name: str) -> None:
        move(f"{staged}/{name}", f"{target}/{name}")

    def remove(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            store.rm_file(f"{target}/{name}")

    with Workers(16) as workers:
        workers.each(place, [name for name in result.files if name not in _LAST])
        workers.each(place, _LAST, 1)
        # Any other shards may be those of a build that is placing them now.
        replaced = earlier.files.keys() - result.files.keys() if earlier else ()
        workers.each(remove, [name for name in replaced if "/" not in name])


def _is_whole(target: str) -> bool:
    if not (found := stored(target)):
        return False
    info = locations.filesystem(target).cat_file(f"{target}/{manifest.INFO}")
    return found.files.keys() <= sizes(target).keys() and (
        found.files[manifest.INFO] == checksum([info])
    )
