"""Which examples each block of an epoch holds."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from h5_tfds import limits
from h5_tfds.examples.layout import Layout, Stretches
from h5_tfds.limits import MIB

_MOST_UNITS = 1 << 22


def share(spans: Sequence[range], number: int, count: int) -> list[range]:
    """The `number`th of `count` consecutive, equal parts."""
    total, kept = sum(map(len, spans)), []
    start, stop = total * number // count, total * (number + 1) // count
    for span in spans:
        kept.append(span[max(0, start) : max(0, stop)])
        start, stop = start - len(span), stop - len(span)
    return [span for span in kept if span]


def window_bytes(layout: Layout) -> float:
    """Enough for many chunks, since a window mixes only as many places as it has chunks."""
    chunk = layout.chunk_bytes
    return min(max(32 * MIB, min(64 * chunk, 64 * MIB), 12 * chunk), limits.memory() * 3 / 8)


def shuffled(
    layout: Layout, spans: Sequence[range], remote: bool, random: np.random.Generator
) -> Iterator[Stretches]:
    """Windows that hold each example once. Each is read in order, and then permuted.

    The examples are cut into units that are cheap to read, and consecutive units form strata.
    Each window takes one unit from every stratum, so it spans a sorted file from end to end.
    """
    window, total = window_bytes(layout), sum(map(layout.nbytes, spans))
    unit = min(max(layout.chunk_bytes, MIB if remote else MIB / 4), window / 8)
    unit = max(unit, total / _MOST_UNITS)
    slack = unit if unit >= layout.chunk_bytes else 0  # Mixing comes before decoding only once.
    cuts = [layout.edges(span, math.ceil(layout.nbytes(span) / unit), slack) for span in spans]
    starts, stops = np.concatenate([c[:-1] for c in cuts]), np.concatenate([c[1:] for c in cuts])
    count = min(len(starts), math.ceil(total / window))
    strata = np.tile(np.arange(count), (-(-len(starts) // count), 1))
    owners = random.permuted(strata, axis=1).ravel()[: len(starts)]
    units = np.lexsort((starts, owners))
    for own in np.split(units, np.cumsum(np.bincount(owners))[:-1]):
        yield Stretches(starts[own], stops[own])
