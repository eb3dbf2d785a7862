"""Fields as stock TFDS features, and back. A subclass of one would not load without h5_tfds."""

import collections
import dataclasses
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from h5_tfds.errors import Error
from h5_tfds.examples.options import Name
from h5_tfds.examples.schema import Field, Schema, flatten, nest
from h5_tfds.hdf5.types import BYTES
from h5_tfds.records.form import form


def to_tfds(schema: Schema) -> Any:
    # TFDS keeps class names in a file that it names by joining the feature's path with dashes.
    files = collections.Counter("-".join(f.name).lower() for f in schema if f.kind == "label")
    tree = nest({f.name: _feature(f, files["-".join(f.name).lower()] == 1) for f in schema})
    for key in {field.name[0] for field in schema if field.steps}:
        tree[key] = tfds.features.Dataset(tree[key])
    return tfds.features.FeaturesDict(tree)


def _feature(field: Field, has_own_file: bool) -> Any:
    lead, shape, encoding = form(field)
    doc = field.doc or None
    if field.kind == "label":
        names = list(field.names)
        # On loading, TFDS strips names, drops empty ones and splits them at line ends.
        kept = all(name and [name.strip()] == name.splitlines() for name in names)
        kept &= len(set(names)) == len(names) > 0 and has_own_file and len(field.key.encode()) < 200
        feature = tfds.features.ClassLabel(
            **{"names": names} if kept else {"num_classes": len(names)}, doc=doc
        )
    elif field.kind in ("image", "encoded"):
        feature = tfds.features.Image(
            shape=field.pixels,
            dtype=np.dtype(field.depth).type,
            encoding_format=field.format,
            doc=doc,
        )
    elif field.dtype == BYTES and not shape:
        feature = tfds.features.Text(doc=doc)
    else:
        dtype = np.str_ if field.dtype == BYTES else field.dtype.type
        feature = tfds.features.Tensor(shape=shape, dtype=dtype, encoding=encoding, doc=doc)
    for size in reversed(field.shape[field.steps : lead]):
        if encoding != "none":  # A sequence cannot hold tensors of several shapes.
            feature = tfds.features.Dataset(feature, doc=doc)
        else:
            feature = tfds.features.Sequence(feature, size if lead == 1 else None, doc=doc)
    return feature


def leaves(features: Any) -> dict[Name, Any]:
    """By name, with the steps of a nested dataset among the others."""
    return flatten(
        features,
        lambda f: (
            isinstance(f, dict) or type(getattr(f, "feature", f)) is tfds.features.FeaturesDict
        ),
    )


def from_tfds(declared: Any, before: Schema) -> dict[Name, Field]:
    """The fields for a subclass's FEATURES. How each is encoded remains our choice."""
    fields = {}
    for path, feature in leaves(declared).items():
        name = tuple("/".join(path).split("/"))
        steps = any(field.steps and field.name[0] == name[0] for field in before)
        lead: tuple[int | None, ...] = (None,) * steps
        if type(feature) is tfds.features.Sequence:
            lead, feature = (*lead, feature.shape[0]), feature.feature
        if not isinstance(feature, tfds.features.FeatureConnector):
            feature = tfds.features.Scalar(dtype=feature)
        if not isinstance(feature, tfds.features.Tensor | tfds.features.Image):
            raise Error(
                f"FEATURES may hold Tensor, Scalar, Text, ClassLabel and Image: {feature!r}."
            )
        dtype = np.dtype(feature.np_dtype)
        dtype = BYTES if dtype.kind in "SU" else dtype
        field = Field(
            name, dtype, lead + tuple(feature.shape), steps=steps, doc=feature.doc.desc or ""
        )
        if isinstance(feature, tfds.features.ClassLabel):
            field = dataclasses.replace(field, kind="label", names=tuple(feature.names))
        elif isinstance(feature, tfds.features.Image):
            if dtype != np.uint8:
                raise Error(f"An Image in FEATURES holds uint8; make {field.key!r} a Tensor.")
            kept_as = feature.encoding_format or "png"
            field = dataclasses.replace(
                field, kind="image", pixels=field.shape[-3:], format=kept_as
            )
        fields[name] = field
    return fields
