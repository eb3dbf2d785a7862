"""`hdf5_generic`."""

from h5_tfds.builders.base import Hdf5Builder


class Hdf5Generic(Hdf5Builder):
    """Any HDF5 files, with the features that their metadata implies."""

    name = "hdf5_generic"
