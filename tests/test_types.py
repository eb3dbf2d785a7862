"""Every kind of type, by every route."""

import h5py
import numpy as np
import pytest
from support import assert_same, column, lists, noise, refusal, write

import h5_tfds


def test_strings(tmp_path, read):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["fixed"] = np.array([b"a\0b", b"\xff\xfe", b""], "S4")
        file["grid"] = np.array([["é", "b"]] * 3, h5py.string_dtype())
        file.create_dataset("partly", (3,), h5py.string_dtype())[1] = "only"
        file.create_dataset("none", (3, 0), "S2")
        expected = {name: file[name][()] for name in ("fixed", "grid", "partly")}
    examples = read(tmp_path / "a.h5")
    for name, values in expected.items():
        assert_same(column(examples, name), values)


def test_strings_as_c_and_fortran_pad_them(tmp_path, read):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, padding in (("c", h5py.h5t.STR_NULLTERM), ("f", h5py.h5t.STR_SPACEPAD)):
            kind = h5py.h5t.C_S1.copy()
            kind.set_size(4), kind.set_strpad(padding)
            stored = h5py.h5d.create(file.id, name.encode(), kind, h5py.h5s.create_simple((3,)))
            stored.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array([b"a\0xy", b"b   ", b"full"]), kind)
        expected = {name: file[name][()] for name in "cf"}
    assert_same({name: column(read(tmp_path / "a.h5"), name) for name in "cf"}, expected)


def test_ranks_and_sizes(tmp_path, read):
    contents = {
        "seven": noise((2, 1, 2, 1, 2, 1, 2)),
        "flat": noise((2, 0, 3)),
        "counts": noise((2, 0), "u4"),
    }
    examples = read(write(tmp_path / "a.h5", contents))
    for name, values in contents.items():
        assert_same(column(examples, name), values)


@pytest.mark.parametrize("dtype", ["f8", "u4", "S3", "?"])
@pytest.mark.parametrize("shapes", [[(2, 0), (3, 0)], [(1, 1), (2, 3)], [(0, 2), (2, 2)]], ids=str)
def test_shapes_that_vary(tmp_path, read, dtype, shapes):
    values = [noise(shape, dtype) for shape in shapes]
    path = write(tmp_path / "a.h5", {f"e{i}/x": value for i, value in enumerate(values)})
    assert_same([example["x"] for example in read(path, root="e*", axis=None)], values)


@pytest.mark.parametrize("dtype", ["i2", "u4", "u8", "f4", "f8"])
def test_lists(tmp_path, read, dtype):
    items = [np.arange(n).astype(dtype) + np.array(2**14, dtype) for n in (3, 0, 1, 2)]
    path = write(tmp_path / "a.h5", {"x": lists(items, dtype)})
    assert_same(column(read(path), "x"), items)
    assert_same(read(path, axis=None)[0]["x"], items)
    write(path, {"x": lists(items, dtype).reshape(2, 2)})
    assert_same(column(read(path), "x"), [items[:2], items[2:]])
    assert h5_tfds.read_hdf5(path, "x").to_list() == [
        [i.tolist() for i in items[n : n + 2]] for n in (0, 2)
    ]


def test_big_endian_lists(tmp_path, read):
    path = write(tmp_path / "a.h5", {"x": lists([[1, 2], [3]], ">i4")})
    with open(path, "rb") as file:
        assert b"\0\0\0\1\0\0\0\2" in file.read()
    assert [example["x"].tolist() for example in read(path)] == [[1, 2], [3]]


def test_compounds(tmp_path, read):
    inner = np.dtype([("b", ">f8"), ("c", "i2", (2, 3))])
    padded = np.dtype(
        {
            "names": ["z", "in", "a/b"],
            "formats": ["u1", inner, "S3"],
            "offsets": [40, 3, 30],
            "itemsize": 48,
        }
    )
    events, tracks = noise(4, padded), noise((4, 5), [("pt", "f4"), ("q", ">i2")])
    path = write(tmp_path / "a.h5", {"events": events, "tracks": tracks}, compression="gzip")
    examples = read(path)
    for key, values in {
        "z": events["z"],
        "in/b": events["in"]["b"],
        "in/c": events["in"]["c"],
        "a_b": events["a/b"],
    }.items():
        assert_same(column(examples, f"events/{key}"), values)
    chosen = read(path, fields={"q": "tracks/q", "c": "events/in/c"})
    assert_same(chosen[1], {"q": tracks["q"][1], "c": events["in"]["c"][1]})
    assert_same(
        read(path, root="tracks")[2], {"value": {"pt": tracks["pt"][2], "q": tracks["q"][2]}}
    )
    assert "Did you mean 'pt'" in refusal(read, path, fields=["tracks/ptt"])


def test_compounds_with_strings_and_lists(tmp_path, read):
    hit = np.dtype([("x", "f8"), ("n", ">i2")])
    table = np.empty(2, [("name", h5py.string_dtype()), ("ids", h5py.vlen_dtype("i4"))])
    table[0], table[1] = ("a", np.array([1], "i4")), ("bc", np.array([2, 3], "i4"))
    path = write(
        tmp_path / "a.h5", {"t": table, "hits": lists([[(0.1, 1)], [(0.2, 2), (0.3, 3)]], hit)}
    )
    expected = {"t": {"name": b"bc", "ids": np.array([2, 3], "i4")}}
    expected["hits"] = {"x": np.array([0.2, 0.3]), "n": np.array([2, 3], "i2")}
    assert_same(read(path)[1], expected)


def test_enums(tmp_path, read):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("dense", data=[1, 0], dtype=h5py.enum_dtype({"on": 1, "off": 0}, ">i2"))
        file.create_dataset("sparse", data=[42, 7], dtype=h5py.enum_dtype({"a": 7, "b": 42}, "u1"))
    assert_same(read(tmp_path / "a.h5")[0], {"dense": 1, "sparse": np.uint8(42)})
    assert read.info.features["dense"].names == ["off", "on"]
    assert read.info.metadata["sparse@names"] == ["7=a", "42=b"]
    with h5py.File(tmp_path / "b.h5", "w") as file:
        file.create_dataset("dense", data=[1], dtype=h5py.enum_dtype({"on": 0, "off": 1}, "i2"))
    assert "class names differ" in refusal(read, tmp_path, fields=["dense"])


def test_array_types_bitfields_opaque_and_references(tmp_path, read):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("array", (2,), "(2,3)>i4")[...] = noise((2, 2, 3), "i4")
        h5py.h5d.create(file.id, b"bits", h5py.h5t.STD_B16BE, h5py.h5s.create_simple((2,)))
        file["bits"][:] = [1, 0x8001]
        file["opaque"] = np.frombuffer(b"a\0\0\0b\0", "V3")
        file["refs"] = np.array([h5py.Reference(), file["bits"].ref], h5py.ref_dtype)
    expected = {
        "array": noise((2, 2, 3), "i4")[1],
        "bits": np.uint16(0x8001),
        "opaque": b"\0b\0",
        "refs": b"/bits",
    }
    assert_same(read(tmp_path / "a.h5")[1], expected)
    assert_same(
        h5_tfds.IOTensor.from_hdf5(tmp_path / "a.h5")("array")[1, :, ::-2],
        expected["array"][:, ::-2],
    )


def test_odd_entries_are_named_and_the_rest_loads(tmp_path, read, caplog):
    contents = {
        "good": [1, 2],
        "null": h5py.Empty("f4"),
        "dangling": h5py.SoftLink("/gone"),
        "loop": h5py.SoftLink("/loop"),
    }
    contents |= {
        "long": np.ones(2, np.longdouble),
        "mixed": np.ones(2, [("a", "i1"), ("b", np.longdouble)]),
    }
    with h5py.File(path := write(tmp_path / "a.h5", contents), "r+") as file:
        h5py.h5d.create(file.id, b"time", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
    assert_same(read(path)[0], {"good": 1, "mixed": {"a": np.int8(1)}})
    left_out = {"null", "dangling", "loop", "long", "mixed/b", "time"}
    assert read.info.metadata["$left_out"].keys() == left_out
    assert all(f"left out {name}:" in caplog.text for name in left_out)
    assert "/time is the HDF5 time type" in refusal(read, path, fields=["time"])
