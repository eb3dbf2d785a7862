"""The streaming dataset, without `tfds.load`."""

from typing import Any

from h5_tfds.builders.generic import Hdf5Generic


def HDF5Dataset(
    files: Any,
    batch_size: int | None = None,
    *,
    split: Any = None,
    shuffle_files: bool = False,
    as_supervised: bool = False,
    decoders: Any = None,
    read_config: Any = None,
    **options: Any,
) -> Any:
    """A `tf.data.Dataset` of the files' examples. `options` are those of `hdf5_generic`."""
    builder = Hdf5Generic(**options | {"files": files, "streaming": True})
    return builder.as_dataset(
        split or builder.outline.only_split(None),
        batch_size=batch_size,
        shuffle_files=shuffle_files,
        as_supervised=as_supervised,
        decoders=decoders,
        read_config=read_config,
    )
