"""What people write without h5_tfds, written as well as it can be."""

import json
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds


def _spec(dataset, shape=None):
    shape = (None, *dataset.shape[1:]) if shape is None else shape
    if dataset.dtype.names:
        return {name: tf.TensorSpec(shape, dataset.dtype[name]) for name in dataset.dtype.names}
    return tf.TensorSpec(shape, tf.string if dataset.dtype == object else dataset.dtype)


def _split(values):
    return {name: values[name] for name in values.dtype.names} if values.dtype.names else values


def _step(file):
    """About 8 MB of whole chunks, so that no chunk cache is needed."""
    row = sum(
        (100 if d.dtype == object else d.dtype.itemsize) * (d.size // len(d)) for d in file.values()
    )
    height = max(d.chunks[0] if d.chunks else 1 for d in file.values())
    return max(1, round(8e6 / row / height)) * height


def tuned(path, batch, rows=slice(None), opener=lambda path: path):
    with h5py.File(opener(path)) as file:
        signature, step = {name: _spec(d) for name, d in file.items()}, _step(file)

    def blocks():
        with h5py.File(opener(path)) as file:
            datasets = dict(file)
            start, stop, _ = rows.indices(len(next(iter(datasets.values()))))
            for at in range(start, stop, step):
                yield {name: _split(d[at : min(at + step, stop)]) for name, d in datasets.items()}

    dataset = tf.data.Dataset.from_generator(blocks, output_signature=signature)
    return (dataset.rebatch(batch) if batch else dataset.unbatch()).prefetch(tf.data.AUTOTUNE)


def per_row(path, batch, most):
    with h5py.File(path) as file:
        signature = {name: _spec(d, d.shape[1:]) for name, d in file.items()}

    def rows():
        with h5py.File(path) as file:
            datasets = dict(file)
            for row in range(most):
                yield {name: dataset[row] for name, dataset in datasets.items()}

    return tf.data.Dataset.from_generator(rows, output_signature=signature).batch(batch).prefetch(2)


def _read(parent, name):
    """The low-level API, which costs a third of `parent[name][()]`."""
    dataset = h5py.h5d.open(parent, name)
    values = np.empty(dataset.shape, dataset.dtype)
    dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
    return values


def many_files(folder, batch):
    paths = [bytes(path) for path in sorted(Path(folder).iterdir())]

    def blocks():
        for start in range(0, len(paths), 128):
            opened = (
                h5py.h5f.open(path, h5py.h5f.ACC_RDONLY) for path in paths[start : start + 128]
            )
            images, labels = zip(
                *((_read(file, b"image"), _read(file, b"label")) for file in opened)
            )
            yield {"image": np.concatenate(images), "label": np.concatenate(labels)}

    signature = {
        "image": tf.TensorSpec((None, 32, 32, 3), tf.uint8),
        "label": tf.TensorSpec((None,), tf.int64),
    }
    return (
        tf.data.Dataset.from_generator(blocks, output_signature=signature)
        .rebatch(batch)
        .prefetch(2)
    )


def many_groups(path, batch):
    def batches():
        with h5py.File(path) as file:
            names = list(file.id)
            for start in range(0, len(names), batch):
                groups = [h5py.h5g.open(file.id, name) for name in names[start : start + batch]]
                points = [_read(group, b"points") for group in groups]
                padded = np.zeros((len(points), max(map(len, points)), 8), "f4")
                for row, values in zip(padded, points):
                    row[: len(values)] = values
                yield {"points": padded, "label": np.array([_read(g, b"label") for g in groups])}

    signature = {
        "points": tf.TensorSpec((None, None, 8), tf.float32),
        "label": tf.TensorSpec((None,), tf.int64),
    }
    return tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(2)


def many_episodes(path, batch):
    def episode(group, read):
        observed = {
            name: read(group, f"obs/{name}")
            for name in ("agentview_rgb", "ee_states", "gripper_states")
        }
        return {name: read(group, name) for name in ("actions", "dones", "rewards")} | {
            "obs": observed
        }

    def episodes():
        with h5py.File(path) as file:
            for group in list(file["data"].values()):  # The view would hold h5py's lock.
                yield episode(group, lambda group, name: _read(group.id, name.encode()))

    with h5py.File(path) as file:
        signature = episode(file["data/demo_00000"], lambda group, name: _spec(group[name]))
    return tf.data.Dataset.from_generator(episodes, output_signature=signature).prefetch(2)


LOOPS = {"files": many_files, "groups": many_groups, "episodes": many_episodes}


def _examples(path, start, stop):
    with h5py.File(path) as file:
        block = {name: dataset[start:stop] for name, dataset in file.items()}
    for row in range(stop - start):
        yield start + row, {name: values[row] for name, values in block.items()}


class HandWritten(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, path, on_beam=False, **kwargs):
        self.path, self.on_beam = str(path), on_beam
        super().__init__(**kwargs)

    def _info(self):
        with h5py.File(self.path) as file:
            features = {
                name: tfds.features.Tensor(shape=d.shape[1:], dtype=d.dtype.type, encoding="bytes")
                if d.ndim > 1 or d.dtype == "f8"
                else d.dtype.type
                for name, d in file.items()
            }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        with h5py.File(self.path) as file:
            count, step = len(next(iter(file.values()))), _step(file)
        slices = [(self.path, at, min(at + step, count)) for at in range(0, count, step)]
        if self.on_beam:
            import apache_beam as beam

            return beam.Create(slices) | beam.FlatMapTuple(_examples)
        return (example for part in slices for example in _examples(*part))


class HandWrittenLibero(tfds.core.GeneratorBasedBuilder):
    """The same dataset as the LIBERO example in docs/collection.md."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, path, **kwargs):
        self.path = path
        super().__init__(**kwargs)

    def _info(self):
        features = tfds.features
        observation = {
            "image": features.Image(shape=(64, 64, 3)),
            "state": features.Tensor(shape=(8,), dtype=np.float32),
        }
        steps = {
            "observation": observation,
            "action": features.Tensor(shape=(7,), dtype=np.float32),
        }
        steps |= {
            "reward": np.uint8,
            "discount": np.float32,
            "language_instruction": features.Text(),
        }
        steps |= dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
        return tfds.core.DatasetInfo(
            builder=self, features=features.FeaturesDict({"steps": features.Dataset(steps)})
        )

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        with h5py.File(self.path) as file:
            text = json.loads(file["data"].attrs["problem_info"])["language_instruction"]
            for name, demo in file["data"].items():
                actions, frames, rewards = (
                    demo[key][()] for key in ("actions", "obs/agentview_rgb", "rewards")
                )
                states = np.hstack([demo["obs/ee_states"], demo["obs/gripper_states"]]).astype("f4")
                kept = np.flatnonzero(np.linalg.norm(actions[:, :6], axis=1) > 1e-4)
                steps = [
                    {
                        "observation": {"image": frames[i, ::-1, ::-1], "state": states[i]},
                        "action": actions[i].astype("f4"),
                        "reward": rewards[i],
                        "discount": float(i != kept[-1]),
                        "language_instruction": text,
                        "is_first": i == kept[0],
                        "is_last": i == kept[-1],
                        "is_terminal": i == kept[-1],
                    }
                    for i in kept
                ]
                yield name, {"steps": steps}
