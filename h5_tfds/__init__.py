"""HDF5 files as TensorFlow Datasets. Importing this registers `hdf5_generic` and `hdf5_rlds`."""

import importlib
from typing import Any

import wrapt

from h5_tfds.errors import Error
from h5_tfds.limits import configure

# Each of these costs a framework import, so it is loaded on first use.
_HOMES = {
    "Hdf5Builder": "builders.base",
    "Hdf5Config": "builders.subclasses",
    "Hdf5RldsBuilder": "builders.rlds",
    "HDF5Dataset": "direct.datasets",
    "IODataset": "direct.tensors",
    "IOTensor": "direct.tensors",
    "ReadFromHdf5": "direct.transform",
    "get_data_format_and_filenames": "direct.tasks",
    "list_hdf5_datasets": "direct.tensors",
    "make_batched_features_dataset": "direct.features",
    "parallel_read": "direct.tasks",
    "read_hdf5": "direct.tensors",
}

__all__ = ["Error", "configure", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'h5_tfds' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"h5_tfds.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)


# Runs now if TFDS is loaded, else when it is: `inspect` and workers never pay for its import.
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("h5_tfds.builders"), "tensorflow_datasets"
)
