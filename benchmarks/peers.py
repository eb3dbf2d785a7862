"""Run by each peer's own Python: peers.py PEER PATH BATCH. Checks it, then prints rows a second."""

import sys
import tempfile
import time

import h5py
import numpy as np


def tensorflow_io(path, batch, names):
    import tensorflow as tf
    import tensorflow_io as tfio

    file = tfio.IOTensor.from_hdf5(path)
    columns, count = {name: file(f"/{name}") for name in names}, file(f"/{names[0]}").shape[0]
    step = max(batch, 1024)  # Slices are far faster than its `IODataset`.
    return lambda: (
        {n: tf.identity(c[at : min(at + step, count)]) for n, c in columns.items()}
        for at in range(0, count, step)
    )


def hugging_face(path, batch, names):
    import datasets

    dataset = datasets.load_dataset("hdf5", data_files=path, split="train", streaming=True)
    return lambda: dataset.with_format("numpy").iter(batch)


def hugging_face_prepare(path):
    import datasets

    with tempfile.TemporaryDirectory() as cache:
        started = time.perf_counter()
        count = len(datasets.load_dataset("hdf5", data_files=path, split="train", cache_dir=cache))
        return count / (time.perf_counter() - started)


def main(peer, path, batch):
    if peer == "hugging_face_prepare":
        return np.median([hugging_face_prepare(path) for _ in range(3)])
    with h5py.File(path) as file:
        expected = {name: dataset[:8] for name, dataset in file.items()}
    batches = globals()[peer](path, int(batch), list(expected))
    first = next(iter(batches()))
    for name, values in expected.items():
        np.testing.assert_allclose(np.asarray(first[name])[:8], values, 1e-6)
    started, count = time.perf_counter(), 0
    for found in batches():
        count += len(found[name])
        if time.perf_counter() - started > 3:
            break
    return count / (time.perf_counter() - started)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
