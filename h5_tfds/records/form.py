"""How each field is stored. The TFDS feature, the encoder and the decoder all follow this."""

from typing import NamedTuple

import numpy as np

from h5_tfds.examples.schema import Field
from h5_tfds.hdf5.types import BYTES, Shape


class Form(NamedTuple):
    lead: int  # How many leading axes are sequences.
    leaf: Shape  # The shape of the tensor within them.
    encoding: str  # TFDS's: 'none' (a list of values), 'bytes' or 'zlib'.


def form(field: Field) -> Form:
    field = field.as_stored()
    shape, dtype = field.shape, field.dtype
    # A list of floats holds only float32; as bytes, uint32 cannot be read.
    only_listed = dtype in (BYTES, np.uint32) or field.kind != "tensor"
    only_bytes = dtype.name in ("float64", "complex64", "complex128")
    lead = int(field.steps)
    if field.kind != "tensor":
        lead = len(shape)
    elif field.ragged:
        in_cells = only_bytes or (field.ragged == lead and not only_listed)
        lead = field.ragged if in_cells else len(shape)
        if not in_cells:
            return Form(lead, (), "none")
    leaf = shape[lead:]
    if only_listed or ((dtype.kind in "biu" or dtype == np.float32) and not leaf):
        return Form(lead, leaf, "none")
    return Form(lead, leaf, "zlib" if leaf.count(None) > 1 else "bytes")
