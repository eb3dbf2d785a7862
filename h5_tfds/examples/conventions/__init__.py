"""What a file declares about the meaning of its contents. Each convention is one module."""

from h5_tfds.examples.conventions.anndata import AnnData
from h5_tfds.examples.conventions.matlab import Matlab
from h5_tfds.examples.conventions.netcdf import NetCdf
from h5_tfds.examples.conventions.plain import Convention
from h5_tfds.examples.conventions.pytables import PyTables
from h5_tfds.hdf5.tree import Group


def of(top: Group, decode: bool, dimension_names: bool) -> Convention:
    attributes = set(top.attribute_names())
    kinds = (Matlab, AnnData, NetCdf, PyTables)
    kind = next((kind for kind in kinds if kind.declared(top, attributes)), Convention)
    return kind(top, decode, dimension_names)
