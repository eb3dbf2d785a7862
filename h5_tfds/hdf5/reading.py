"""What lives while data is read: threads and caches for a whole run, open files for one block."""

import collections
import functools
import math
import os
import threading
import weakref
from typing import Any, Self

import h5py
import numpy as np

from h5_tfds import limits
from h5_tfds.errors import Error
from h5_tfds.hdf5.opening import open_file
from h5_tfds.hdf5.source import LocalBytes, RemoteBytes, Source, open_bytes
from h5_tfds.workers import Workers

_ALIGNMENT = 64  # TensorFlow adopts a buffer without a copy only if it is aligned so.
_RECYCLED = 256 << 10  # The allocator reuses smaller buffers by itself.


class ChunkCache:
    """Decoded chunks of which a read needed only a part. The least recently used go first."""

    def __init__(self, capacity: int):
        self.capacity = capacity
        self._size = 0
        self._chunks: collections.OrderedDict[Any, np.ndarray] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any) -> np.ndarray | None:
        with self._lock:
            if key in self._chunks:
                self._chunks.move_to_end(key)
            return self._chunks.get(key)

    def put(self, key: Any, chunk: np.ndarray) -> None:
        with self._lock:
            if key not in self._chunks and chunk.nbytes <= self.capacity:
                self._chunks[key] = chunk
                self._size += chunk.nbytes
            while self._size > self.capacity:
                self._size -= self._chunks.popitem(last=False)[1].nbytes


class Session(Workers):
    """The threads, chunk cache and spare buffers of one stream, build or read."""

    def __init__(self, remote: bool = False, cache: ChunkCache | None = None):
        super().__init__(limits.threads(remote))
        self.cache = cache
        self._spare: collections.deque[np.ndarray] = collections.deque(maxlen=256)

    def __exit__(self, *_: Any) -> None:
        super().__exit__()
        self._spare.clear()

    def depth(self, block_bytes: float) -> int:
        """How many blocks to make in advance: one for each thread, as far as memory allows."""
        return int(max(1, min(self.threads + 1, limits.memory() // 4 // block_bytes)))

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An aligned array. Large ones reuse memory, since fresh pages cost as much as a read."""
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or size < 4096:
            return np.empty(shape, dtype)
        storage = self._reused(size) if size >= _RECYCLED else None
        if storage is None:
            storage = np.empty(size + size // 16 + _ALIGNMENT, np.uint8)
        start = -storage.ctypes.data % _ALIGNMENT
        # Every view keeps `owner` alive, so its end means that the memory is free.
        owner = np.frombuffer(storage.data[start : start + size], np.uint8)
        if size >= _RECYCLED:
            weakref.finalize(owner, _recycle, weakref.ref(self), storage).atexit = False
        return owner.view(dtype).reshape(shape)

    def _reused(self, size: int) -> np.ndarray | None:
        try:
            for _ in range(len(self._spare)):
                storage = self._spare.pop()
                if size + _ALIGNMENT <= len(storage) <= 2 * size:
                    return storage
                self._spare.appendleft(storage)
            self._spare.pop()  # Nothing fits: let one go, so that misfits cannot pile up.
        except IndexError:
            pass
        return None


def _recycle(reference: "weakref.ref[Session]", storage: np.ndarray) -> None:
    if (session := reference()) and not session.stopped:
        session._spare.append(storage)


def default_cache() -> ChunkCache:
    return ChunkCache(limits.memory() // 16)


class RandomAccess:
    """Gives each of many small reads a session, all with one chunk cache."""

    def __init__(self, remote: bool):
        self._remote = remote
        self._caches: dict[int, ChunkCache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomAccess, (self._remote,)

    def session(self) -> Session:
        # A cache of each process's own: a fork may have copied its lock while it was held.
        if (cache := self._caches.get(os.getpid())) is None:
            cache = ChunkCache(limits.memory() // 3)
            self._caches = {os.getpid(): cache}
        return Session(self._remote, cache)


class Reading:
    """The files that one block is read from. Leaving it checks that none of them has changed.

    No file stays open between blocks, which is what makes plans safe to fork and to pickle.
    """

    def __init__(self, session: Session):
        self.session = session
        self.shared: dict[Any, Any] = {}  # What several columns of the same rows would each read.
        self._bytes: dict[Source, LocalBytes | RemoteBytes] = {}
        self._files: dict[Source, h5py.h5f.FileID] = {}
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._files.clear()
        problem = None
        for file in self._bytes.values():
            try:
                file.close()
            except Error as error:
                problem = error
        # A change explains any other failure better than that failure does.
        if problem and (kind is None or issubclass(kind, Exception)):
            raise problem from None

    def bytes(self, source: Source) -> LocalBytes | RemoteBytes:
        if source not in self._bytes:
            with self._lock:
                if source not in self._bytes:
                    self._bytes[source] = open_bytes(source)
        return self._bytes[source]

    def file(self, source: Source) -> h5py.h5f.FileID:
        with self._lock:
            if source not in self._files:
                self.bytes(source)
                self._files[source] = open_file(source)
            return self._files[source]

    def path_of(self, source: Source, reference: h5py.Reference) -> str:
        """The path that an object reference points to; empty for a null reference."""
        if not reference:
            return ""
        target = h5py.h5r.dereference(reference, self.file(source))
        return _paths(source).get(h5py.h5o.get_info(target).addr, "")


@functools.lru_cache(maxsize=4)
def _paths(source: Source) -> dict[int, str]:
    """One walk for all references: the library would walk the file for each."""
    file = open_file(source)
    paths = {h5py.h5o.get_info(file).addr: "/"}

    def note(name: bytes, info: Any) -> None:
        paths[info.addr] = "/" + name.decode(errors="backslashreplace")

    h5py.h5o.visit(file, note, info=True)
    return paths
