"""The TFDS builders. Only this package touches TFDS's private hooks."""

from h5_tfds.builders.generic import Hdf5Generic
from h5_tfds.builders.rlds import Hdf5RldsBuilder

__all__ = ["Hdf5Generic", "Hdf5RldsBuilder"]
