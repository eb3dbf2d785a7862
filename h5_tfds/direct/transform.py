"""HDF5 files as the source of a Beam pipeline."""

import math
import pickle
from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from h5_tfds import limits
from h5_tfds.examples.layout import spans
from h5_tfds.examples.options import Options
from h5_tfds.examples.outline import outline
from h5_tfds.hdf5.reading import Session

_PART_BYTES = 64 * limits.MIB


class ReadFromHdf5(beam.PTransform):
    """The files' examples, as dicts of NumPy values. `options` are those of `hdf5_generic`.

    A PCollection has no order, so `preshuffle` does nothing here.
    """

    def __init__(self, files: Any, *, split: str | None = None, **options: Any):
        super().__init__()
        found = outline(Options.parse(options | {"files": files}))
        found.log()
        plan = found.plans[found.only_split(split)]
        rows = range(len(plan))
        count = max(math.ceil(plan.layout.nbytes(rows) / _PART_BYTES), min(len(plan.segments), 64))
        with Session() as session:
            parts = spans(plan.layout.edges(rows, count, _PART_BYTES))
            self._parts = [pickle.dumps(plan.part(part, session)) for part in parts]

    def expand(self, pipeline: Any) -> Any:
        return pipeline | "Parts" >> beam.Create(self._parts) | "Read" >> beam.FlatMap(_examples)


def _examples(packed: bytes) -> Iterator[dict[str, Any]]:
    for block in pickle.loads(packed).blocks():
        yield from block.examples()
