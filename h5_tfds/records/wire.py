"""Varints and TFRecord framing, for whole columns at once."""

import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import fastcrc
import numpy as np

from h5_tfds.hdf5.reading import Session

HEAD, TAIL = 12, 4  # A length and its checksum; the checksum of the data.
LARGE_RECORD = 4096  # Bytes. From here on, a call for each record costs less than a copy of it.
_crc = fastcrc.crc32.iscsi
_U = np.uint64
# Three steps spread 56 bits into eight groups of seven: (shift, the bits that move).
_SPREAD = [
    (_U(4), _U(0x00FFFFFFF0000000)),
    (_U(2), _U(0x0FFFC0000FFFC000)),
    (_U(1), _U(0x3F803F803F803F80)),
]


def varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def varint_width(dtype: np.dtype) -> int:
    return {"bool": 1, "uint8": 2, "uint16": 3, "uint32": 5}.get(dtype.name, 10)


def padded_varints(values: np.ndarray, width: int) -> np.ndarray:
    """Varints that all take `width` bytes, on a new last axis. Both parsers accept them."""
    numbers = values.astype(np.int64, copy=False).view(_U)
    words = np.empty((*values.shape, 2 if width > 8 else 1), _U)
    bits = int(numbers.max(initial=0)).bit_length()  # Most integers are small, and need few steps.
    low: Any = numbers & _U((1 << 56) - 1) if bits > 56 else numbers
    for shift, moving in _SPREAD:
        if bits > 7 * shift:
            low = low & ~moving | (low & moving) << shift
    more = _U(int.from_bytes(b"\x80" * min(8, width - 1), "little"))
    np.bitwise_or(low, more, out=words[..., 0])
    if width > 8:
        high = numbers >> _U(56) | numbers >> _U(63) << _U(8) if bits > 56 else _U(0)
        words[..., 1] = high | _U(0x80)
    return words.view(np.uint8)[..., :width]


def from_padded_varints(data: np.ndarray) -> np.ndarray:
    words = np.zeros((*data.shape[:-1], 2), _U)
    copy_runs(words.view(np.uint8)[..., : data.shape[-1]], data)
    low, high = words[..., 0] & _U(0x7F7F7F7F7F7F7F7F), words[..., 1]
    for shift, moving in reversed(_SPREAD):
        low = low & ~(moving << shift) | low >> shift & moving
    return (low | (high & _U(0x7F)) << _U(56) | high >> _U(8) << _U(63)).view(np.int64)


def copy_runs(target: np.ndarray, data: np.ndarray) -> None:
    """Copies bytes, moving each run along the last axis as one item, which is far faster."""
    if width := data.shape[-1]:
        target.view(f"V{width}")[...] = data.view(f"V{width}")


def gather(data: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """The `width` bytes at each start, as rows."""
    if not len(starts):
        return np.empty((0, width), np.uint8)
    return _at_every_byte(data, width)[starts].view(np.uint8).reshape(-1, width)


def _at_every_byte(data: np.ndarray, width: int) -> np.ndarray:
    return np.ndarray(len(data) - width + 1, f"V{width}", data.data, strides=(1,))


def _masked(checksums: Iterable[int] | np.ndarray) -> np.ndarray:
    crc = checksums if isinstance(checksums, np.ndarray) else np.fromiter(checksums, np.uint32)
    return (crc >> 15 | crc << 17) + np.uint32(0xA282EAD8)


def template_checksums(
    template: bytes, payloads: Sequence[tuple[int, np.ndarray]], session: Session
) -> np.ndarray:
    """Of many copies of `template`, in each of which a row of every payload replaces zeros.

    A CRC is linear, so each pair of bytes changes it by what a table says. For small records that
    costs less than a call for each, and leaves the GIL free.
    """
    count = len(payloads[0][1])
    crc, change = (session.empty((count,), np.dtype(np.uint32)) for _ in range(2))
    index = session.empty((count,), np.dtype(np.intp))
    crc[:] = _crc(template)
    for offset, payload in payloads:
        for at in range(0, payload.shape[1], 2):
            pair = payload[:, at : at + 2]
            index[:] = pair.view(f"<u{pair.shape[1]}")[:, 0]
            table = _changes(len(template) - offset - at)
            crc ^= table.take(index, out=change, mode="wrap")
    return _masked(crc)


@functools.lru_cache(maxsize=96)
def _changes(distance: int) -> np.ndarray:
    """What each value of the two bytes that start so far from the end does to a CRC."""
    table = np.zeros(1, np.uint32)
    for bit in range(min(16, 8 * distance)):
        change = _crc((1 << bit).to_bytes(distance, "little")) ^ _crc(bytes(distance))
        table = np.concatenate((table, table ^ np.uint32(change)))
    return table


def heads(lengths: np.ndarray) -> np.ndarray:
    """The frame that goes before data of each length."""
    unique, inverse = np.unique(lengths, return_inverse=True)
    found = np.empty(len(unique), [("length", "<u8"), ("checksum", "<u4")])
    found["length"] = unique
    found["checksum"] = _masked(_crc(struct.pack("<Q", n)) for n in unique.tolist())
    return found[inverse].view(np.uint8).reshape(-1, HEAD)


class Records(NamedTuple):
    """Framed records, end to end, as they lie in a TFRecord file."""

    data: np.ndarray
    sizes: np.ndarray  # Of each, with its frame.

    @classmethod
    def joined(cls, parts: list["Records"], session: Session) -> "Records":
        if len(parts) == 1:
            return parts[0]
        data, sizes = zip(*parts)
        out = session.empty((sum(map(len, data)),), data[0].dtype)
        return cls(np.concatenate(data, out=out), np.concatenate(sizes))

    @classmethod
    def framing(cls, payloads: list[bytes]) -> "Records":
        """With blank frames, for payloads whose own file format has checked them."""
        lengths = np.fromiter(map(len, payloads), np.int64, len(payloads))
        data = bytearray(HEAD + TAIL).join([b"", *payloads, b""])
        return cls(np.frombuffer(data, np.uint8)[TAIL:-HEAD], lengths + HEAD + TAIL)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def matrix(self) -> np.ndarray | None:
        """A row for each record, if they all have one size."""
        if len(self.sizes) and (self.sizes == self.sizes[0]).all():
            return self.data.reshape(len(self.sizes), -1)
        return None

    @classmethod
    def placed(cls, parts: list["Records"], places: np.ndarray, session: Session) -> "Records":
        """The records of the parts, each moved to the number that `places` has for it."""
        sizes = np.concatenate([part.sizes for part in parts])
        out = session.empty((sum(len(part.data) for part in parts),), np.dtype(np.uint8))
        if len(sizes) and (sizes == sizes[0]).all():
            rows, at = out.view(f"V{sizes[0]}"), 0
            for part in parts:
                own = places[at : (at := at + len(part.sizes))]
                rows.put(own, part.data.view(rows.dtype), mode="wrap")  # Faster than an index.
            return cls(out, sizes)
        result = cls(out, np.empty_like(sizes))
        result.sizes[places] = sizes
        cls.joined(parts, session)._copy_to(out, result.starts[places])
        return result

    def _copy_to(self, out: np.ndarray, targets: np.ndarray) -> None:
        """NumPy moves items of one width, so a small record goes as two that overlap."""
        starts, sizes = self.starts, self.sizes
        widths = np.minimum(np.int64(1) << (np.frexp(sizes)[1] - 1), LARGE_RECORD)
        for width in np.unique(widths).tolist():
            own = np.flatnonzero(widths == width)
            if width == LARGE_RECORD:
                for to, start, size in zip(*(a[own].tolist() for a in (targets, starts, sizes))):
                    out[to : to + size] = self.data[start : start + size]
                continue
            source, target = _at_every_byte(self.data, width), _at_every_byte(out, width)
            for skipped in (0, sizes[own] - width):
                target[targets[own] + skipped] = source[starts[own] + skipped]

    def payloads(self) -> list[bytes]:
        if (rows := self._rows()) is not None:
            return [payload for (payload,) in rows]
        return list(map(bytes, self.views(HEAD, TAIL)))

    def sealed(self, checksums: np.ndarray | None = None) -> "Records":
        """With each record's checksum filled in."""
        checksums = self._checksums() if checksums is None else checksums
        _at_every_byte(self.data, TAIL)[np.cumsum(self.sizes) - TAIL] = checksums.view("V4")
        return self

    def is_intact(self) -> bool:
        stored = gather(self.data, np.cumsum(self.sizes) - TAIL, TAIL).view("<u4").ravel()
        frames = gather(self.data, self.starts, HEAD)
        return np.array_equal(stored, self._checksums()) and np.array_equal(
            frames, heads(self.sizes - HEAD - TAIL)
        )

    def _rows(self) -> Iterator[tuple[bytes]] | None:
        """Small records of one size, for which a copy costs less than a view."""
        matrix = self.matrix
        if matrix is None or matrix.shape[1] > 2048:
            return None
        return struct.iter_unpack(f"{HEAD}x{matrix.shape[1] - HEAD - TAIL}s{TAIL}x", self.data.data)

    def views(self, head: int = 0, tail: int = 0) -> Iterator[Any]:
        """Each record, less so many bytes at either end."""
        starts = self.starts
        bounds = map(slice, (starts + head).tolist(), (starts + self.sizes - tail).tolist())
        return map(self.data.data.__getitem__, bounds)

    def _checksums(self) -> np.ndarray:
        if (rows := self._rows()) is None:
            return _masked(map(_crc, self.views(HEAD, TAIL)))
        return _masked(itertools.starmap(_crc, rows))
