"""`hdf5_rlds`."""

from h5_tfds.builders.base import Hdf5Builder
from h5_tfds.examples import recipes


class Hdf5RldsBuilder(Hdf5Builder):
    """Robot and RL episodes in the RLDS format."""

    name = "hdf5_rlds"
    _RECIPE = recipes.RLDS
