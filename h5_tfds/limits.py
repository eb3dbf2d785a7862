"""How large an input may be, and how much of the machine reading it may use."""

import functools
import math
import os
import re
import resource
from pathlib import Path

from h5_tfds.errors import Error, size_text

MIB = 1 << 20
EXAMPLE_BYTES = 2000 * MIB  # A protocol buffer ends at 2 GiB.
CHUNK_BYTES = 2048 * MIB
DEPTH = 64  # Of groups, of links that lead to links, and of types within types.
FEATURES = 20_000
REVISITS = 100_000  # Entries met again through links: a few links can declare billions.

_configured: dict[str, int | str | None] = {}


def configure(*, threads: int | None = None, memory: int | str | None = None) -> None:
    """Caps the threads, and the bytes in flight (as `'512MB'`), of each stream or build.

    What is left out returns to H5_TFDS_THREADS or H5_TFDS_MEMORY, and then to the default.
    """
    for name, value in (settings := {"threads": threads, "memory": memory}).items():
        if value is not None:
            _amount(name, value)
    _configured.update(settings)


def threads(remote: bool = False) -> int:
    """Threads that wait on a store use no core, so remote reads get more of them."""
    return _setting("threads") or max(_cores(os.getpid()), 16 if remote else 1)


def memory() -> int:
    return _setting("memory") or 512 * MIB


def check_whole_read(size: int, what: str) -> None:
    if size > (most := _process_memory()):
        raise Error(
            f"{what}: reading {size_text(size)} at once is past the limit, which is the "
            f"{size_text(most)} of memory that this process may use. Read a slice, or stream it."
        )


def _setting(name: str) -> int | None:
    value = _configured.get(name) or os.environ.get(f"H5_TFDS_{name.upper()}")
    return _amount(name, value) if value else None


def _amount(name: str, value: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmg])i?)?b?", str(value).strip().lower())
    amount = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if amount < 1:
        raise Error(f"{name} must be a positive amount, such as 4 or '512MB', not {value!r}.")
    return amount


def _cgroup(name: str) -> list[int]:
    """The numbers in a container's limit file; none where it sets no limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if os.access(path, os.R_OK) else []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


@functools.cache
def _container() -> tuple[float, float]:
    quota, cap = _cgroup("cpu.max"), _cgroup("memory.max")
    return math.ceil(quota[0] / quota[1]) if quota else math.inf, cap[0] if cap else math.inf


@functools.cache
def _cores(process: int) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(allowed or 1, _container()[0]))


def _process_memory() -> int:
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(physical, _container()[1], address_space if address_space > 0 else math.inf))
