"""Listing, reading and slicing, eagerly and in graphs."""

import signal
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, lists, noise, plain, refusal, write
from test_reader import keys

import h5_tfds as tfio

X = noise((9, 4, 3), ">f8")
TABLE = noise(9, [("a", "i2"), ("b", "f4", (2,))])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    contents = {
        "g/x": X,
        "table": TABLE,
        "text": [b"a", b"bc"],
        "lists": lists([[1], [], [2, 3]], "i4"),
        "one": 2.5,
    }
    return write(tmp_path_factory.mktemp("direct") / "a.h5", contents, compression="gzip")


def test_listing(path):
    assert tfio.list_hdf5_datasets(path) == {
        "/g/x": tf.TensorSpec((9, 4, 3), tf.float64),
        "/table": {"a": tf.TensorSpec((9,), tf.int16), "b": tf.TensorSpec((9, 2), tf.float32)},
        "/text": tf.TensorSpec((2,), tf.string),
        "/lists": tf.RaggedTensorSpec((3, None), tf.int32),
        "/one": tf.TensorSpec((), tf.float64),
    }


def test_reading(path):
    assert_same(tfio.read_hdf5(path, "g/x", 2, 5), X[2:5])
    assert_same(tfio.read_hdf5(path, "/g/x", [1, None, 1], [99, -1]), X[1:, :-1, 1:])
    assert_same(tfio.read_hdf5(path, "table", stop=2), {name: TABLE[name][:2] for name in "ab"})
    assert_same(tfio.read_hdf5(path, "table/b", [0, 1]), TABLE["b"][:, 1:])
    assert tfio.read_hdf5(path, "lists", 1).to_list() == [[], [2, 3]]
    assert tfio.read_hdf5(path, "one") == 2.5 and tfio.read_hdf5(path, "text", 2).shape == (0,)
    assert "Did you mean 'text'" in refusal(tfio.read_hdf5, path, "test")
    assert "is a group" in refusal(tfio.read_hdf5, path, "g")


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u4", "u8", "f2", ">f4", "f8", "c8", "c16"])
def test_large_reads(tmp_path, dtype):
    values = noise((1100, 1024), dtype)
    assert_same(tfio.read_hdf5(write(tmp_path / "a.h5", {"x": values}), "x"), values)


def test_a_sub_block_reads_only_its_chunks(tmp_path):
    path = write(tmp_path / "a.h5", {"x": X}, chunks=(3, 2, 3), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((3, 2, 0), b"not gzip")
    assert_same(tfio.read_hdf5(path, "x", [0, 0], [9, 2]), X[:, :2])
    assert_same(tfio.IOTensor.from_hdf5(path)("x")[[8, 0]], X[[8, 0]])
    assert "corrupt" in refusal(tfio.read_hdf5, path, "x")


def test_io_tensor(path):
    file = tfio.IOTensor.from_hdf5(filename=path)
    x = file("/g/x")
    assert file.keys[0] == "/g/x" and file.spec[0] == file.spec["/g/x"] == x.spec
    assert (x.shape, x.dtype, len(x)) == ((9, 4, 3), tf.float64, 9)
    for found in (x.to_tensor(), np.asarray(x), np.stack(list(x))):
        assert_same(found, X)
    assert_same(file("table")[..., -1], {"a": TABLE["a"][-1], "b": TABLE["b"][-1]})
    assert file("lists")[2].numpy().tolist() == [2, 3] and file("text")[1] == b"bc"
    with pytest.raises(IndexError, match="a.h5: /g/x: index 9"):
        x[9]


@given(keys(X.shape), st.booleans())
def test_indexing_equals_numpy(path, key, in_graph):
    x = tfio.IOTensor.from_hdf5(path)("g/x")
    if in_graph:
        function = tf.function(lambda: x[key], autograph=False).get_concrete_function()
        assert function.structured_outputs.shape == X[key].shape
    assert_same(function() if in_graph else x[key], X[key])


def test_indices_that_are_tensors(path):
    x = tfio.IOTensor.from_hdf5(path)("g/x")

    def pick(i):
        return (
            x[i],
            x[i : i + 2, 1],
            x[tf.stack([i, 0]), ..., 1:],
            tfio.read_hdf5(path, "g/x", i, i + 1),
        )

    dataset = tf.data.Dataset.range(3).map(pick, num_parallel_calls=3)
    assert [spec.shape.as_list() for spec in dataset.element_spec] == [
        [4, 3],
        [None, 3],
        [2, 4, 2],
        [None, 4, 3],
    ]
    assert_same(
        plain(dataset),
        [[X[i], X[i : i + 2, 1], X[[i, 0], ..., 1:], X[i : i + 1]] for i in range(3)],
    )


def test_file_names_that_are_tensors(tmp_path):
    paths = [
        write(tmp_path / f"{i}.h5", {"x": np.full((3, 2), i, "i4"), "y": [i] * 3}) for i in range(8)
    ]
    names, spec = (
        tf.data.Dataset.from_tensor_slices(paths),
        {"/x": tf.TensorSpec((None, 2), tf.int32), "y": tf.int64},
    )

    def whole(name):
        file = tfio.IOTensor.from_hdf5(name, spec=spec)
        return file("/x")[1:], file("/y").to_tensor()

    def rows(name):
        return tf.data.Dataset.zip(
            *(tfio.IODataset.from_hdf5(name, key, spec=spec) for key in "xy")
        )

    assert [(x.numpy().tolist(), y.numpy().tolist()) for x, y in names.map(whole, 4)] == [
        ([[i, i]] * 2, [i] * 3) for i in range(8)
    ]
    pairs = [(int(x[0]), int(y)) for x, y in names.interleave(rows, 4, num_parallel_calls=4)]
    assert sorted(pairs) == [(i, i) for i in range(8) for _ in range(3)]
    with pytest.raises(ValueError, match="pass `spec`"):
        names.map(lambda name: tfio.read_hdf5(name, "x"))
    with pytest.raises(tf.errors.OpError, match="0.h5: /x is .*int32.* but `spec` says .*float32"):
        list(names.map(lambda name: tfio.read_hdf5(name, "x", spec=tf.float32)))
    assert "`spec` says" in refusal(
        tfio.IOTensor.from_hdf5, paths[0], {"/x": tf.TensorSpec((4, 2), tf.int32)}
    )


def test_io_dataset(path):
    rows = tfio.IODataset.from_hdf5(path, "/g/x")
    assert rows.element_spec == tf.TensorSpec((4, 3), tf.float64) and len(rows) == 9
    assert_same(plain(rows), list(X))
    assert [row.numpy().tolist() for row in tfio.IODataset.from_hdf5(path, "lists")] == [
        [1],
        [],
        [2, 3],
    ]
    assert_same(
        plain(tfio.IODataset.from_hdf5(path, "table"))[4], {name: TABLE[name][4] for name in "ab"}
    )
    assert "has no rows" in refusal(tfio.IODataset.from_hdf5, path, "one")


def test_ctrl_c_abandons_a_read(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2000, 1 << 18), "u1", chunks=(1, 1 << 18), compression="gzip")
        file["x"][0] = noise(1 << 18, "u1") % 64
        chunk = file["x"].id.read_direct_chunk((0, 0))[1]
        for row in range(2000):
            file["x"].id.write_direct_chunk((row, 0), chunk)
    # Counts chunks and not seconds: after the signal, each thread ends with the job that it has.
    code = """if True:
        import signal, sys, threading, time, imagecodecs, h5_tfds
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        decode, calls = imagecodecs.deflate_decode, []
        def slowly(*args, **kwargs):
            calls.append(len(calls) == 20 and print(flush=True))
            time.sleep(0.02)
            return decode(*args, **kwargs)
        imagecodecs.deflate_decode = slowly
        try:
            h5_tfds.read_hdf5(sys.argv[1], "x")
        except KeyboardInterrupt:
            print(len(calls), threading.active_count())
    """
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        time.sleep(0.01)
        reader.send_signal(signal.SIGINT)
        calls, threads = map(int, reader.stdout.read().split())
    assert calls < 500 and threads == 1
