"""The layouts that people bring, each by every route."""

import io
import json

import h5py
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from support import DUMMY, assert_same, column, lists, noise, offers, python, refusal, write

import h5_tfds


def picture(pixels, format):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def test_files_in_all_their_forms(tmp_path, monkeypatch):
    folder = tmp_path / "my däta [1], v2"
    names = ["part_2.H5", "part_10.hdf5", "part_11 [a,b].nc", "part_12.mat"]
    paths = [write(folder / name, {"x": [i]}) for i, name in enumerate(names)]
    (folder / "notes.txt").write_text("not data")
    (folder / "._part_2.H5").write_text("a resource fork")
    (tmp_path / "plain").symlink_to(folder)
    monkeypatch.setenv("HOME", str(tmp_path))

    def found(files, **options):
        return h5_tfds.HDF5Dataset(files, -1, **options)["x"].numpy().tolist()

    assert found(folder) == found(paths[::-1]) == found(f"{folder}/part_*") == [0, 1, 2, 3]
    assert (
        found(folder.glob("part*"))
        == found(f"~/{folder.name}")
        == found(f"hdf5:{folder}")
        == [0, 1, 2, 3]
    )
    assert found(paths[2]) == [2] and found([paths[0], paths[0]]) == [0]
    assert found("hdf5:~/plain/*.H5, ~/plain/*.mat") == [0, 3]
    assert found(folder, file_fraction=0.7) == [0, 1]
    assert found({"train": paths[:1], "test": paths[1:2]}, split="test") == [1]


def test_shapes_and_types_come_from_all_files(tmp_path, read):
    parts = [noise((2, 2, 3), "u1"), np.empty((0, 2, 3), "u1"), np.ones((1, 3, 2), "f4")]
    for number, part in enumerate(parts):
        write(tmp_path / f"{number}.h5", {"x": part})
    assert_same(column(read(tmp_path), "x"), [row.astype("f4") for part in parts for row in part])
    assert read.info.features["x"].shape == (None, None)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"x": np.ones(2), "y": [1, 2]}, ["int64", "float64"]),
        ({"x": np.ones((2, 1), int), "y": [1, 2]}, ["rank"]),
        ({"x": [1, 2], "y": 1}, ["rank"]),
        ({"x": [1, 2]}, ["/y", "`default`"]),
    ],
)
def test_files_that_conflict_are_both_named(tmp_path, read, other, words):
    write(tmp_path / "a.h5", {"x": [1, 2], "y": [1, 2]})
    write(tmp_path / "b.h5", other)
    message = refusal(read, tmp_path)
    assert all(word in message for word in ["a.h5", "b.h5", *words])


def test_defaults_and_casts_resolve_conflicts(tmp_path, read):
    write(tmp_path / "a.h5", {"x": [1], "y": [[1.5, 2]], "s": [b"a"]})
    write(tmp_path / "b.h5", {"x": [2.0]})
    fields = {
        "x": {"dtype": "float32"},
        "y": {"path": "y", "default": -1},
        "s": {"path": "s", "default": "none"},
    }
    expected = {"x": np.float32(2), "y": np.array([-1.0, -1]), "s": b"none"}
    assert_same(read(tmp_path, fields=fields | {"k": {"default": 7}})[1], expected | {"k": 7})


def test_companion_files(tmp_path, read):
    x = write(tmp_path / "x.h5", {"x": noise((4, 3, 3, 3), "u1")})
    y = write(tmp_path / "y.h5", {"y": np.arange(4, dtype="u1").reshape(4, 1, 1, 1)})
    fields = {"image": "x", "label": {"path": "y", "files": y, "select": "0, 0, 0"}}
    assert_same(column(read(x, fields=fields), "label"), np.arange(4, dtype="u1"))
    write(y, {"y": np.zeros((3, 1, 1, 1))})
    assert "y.h5" in refusal(read, x, fields=fields)


def test_listed_companions_pair_up_as_written(tmp_path, read):
    files = [write(tmp_path / f"{name}.h5", {"x": [n]}) for n, name in enumerate("bca")]
    labels = [write(tmp_path / f"{name}.h5", {"y": [n]}) for n, name in enumerate("zxy")]
    examples = read(files, fields={"x": "x", "y": {"files": labels}})
    assert examples == [{"x": n, "y": n} for n in (2, 0, 1)]


def test_groups_that_name_splits(tmp_path, read):
    path = write(
        tmp_path / "a.h5", {"Train/x": [1, 2, 3], "VAL/x": [4], "classes": [b"a", b"b", b"c"]}
    )
    assert read(path, "val") == [{"x": 4}]
    assert {name: s.num_examples for name, s in read.info.splits.items()} == {"train": 3, "val": 1}
    assert read.info.metadata["classes"] == ["a", "b", "c"]
    write(path, {"train/x": [1], "test/x": [2], "unlabelled/x": [3]})
    assert read(path, "unlabelled", **offers(refusal(read, path))[0]) == [{"x": 3}]


def test_nearest_neighbour_benchmarks(tmp_path, read):
    contents = {"train": noise((100, 4)), "test": noise((10, 4)), "neighbors": noise((10, 3), "i4")}
    message = refusal(read, path := write(tmp_path / "a.h5", contents))
    assert_same(
        column(read(path, "test", **offers(message)[0]), "neighbors"), contents["neighbors"]
    )
    test = {"vector": "test", "neighbors": {"path": "neighbors", "default": -1}}
    examples = read(
        path, splits={"train": {"fields": {"vector": "train"}}, "test": {"fields": test}}
    )
    assert_same(column(examples, "neighbors"), np.full((100, 3), -1, "i4"))


def test_a_file_for_each_volume(tmp_path, read):
    volumes = [noise((2, 3, 4), "c8"), noise((3, 2, 5), "c8")]
    for i, volume in enumerate(volumes):
        write(tmp_path / f"{i}.h5", {"kspace": volume, "header": f"<h{i}>", "@max": i + 0.5})
    slices = read(tmp_path, fields=["kspace", "header", "@max", "$file", "$row"])
    assert_same(
        slices[3],
        {"kspace": volumes[1][1], "header": b"<h1>", "max": 1.5, "file": b"1.h5", "row": 1},
    )
    assert_same(
        read(tmp_path, axis=None),
        [{"kspace": v, "header": f"<h{i}>".encode()} for i, v in enumerate(volumes)],
    )
    assert read.info.metadata["@max"] == {"$varies": {"0.h5:/": 0.5, "1.h5:/": 1.5}}


def test_episodes_steps_and_members(read):
    path = DUMMY / "robot.h5"
    assert offers(refusal(read, path)) == [
        {"root": "data/demo_*", "axis": None},
        {"root": "data/demo_*"},
    ]
    with h5py.File(path) as file:
        actions = [file[f"data/demo_{i}/actions"][()] for i in range(12)]
    assert_same(column(read(path, root="data/demo_*", axis=None), "actions"), actions)
    fields = {"a": "actions", "demo": "$root", "info": "..@problem_info"}
    fields["task"] = {"path": "..@problem_info", "json": "language_instruction"}
    splits = {"train": {"members": "mask/train"}, "valid": {"members": "mask/valid"}}
    steps = read(path, "valid", root="data/demo_*", fields=fields, splits=splits)
    assert_same(column(steps, "a"), np.concatenate(actions[10:]))
    assert steps[-1]["demo"] == b"/data/demo_11" and steps[0]["task"] == b"reach the red disc"
    assert json.loads(steps[0]["info"].item()) == {"language_instruction": "reach the red disc"}


@pytest.mark.parametrize("names", [["demo_0", "demo_1"], ["ann", "bo", "cy", "di", "ed"]])
def test_like_groups_of_equal_length_are_still_ambiguous(tmp_path, read, names):
    path = write(tmp_path / "a.h5", {f"{name}/x": [1, 2, 3] for name in names})
    assert [len(read(path, **o)) for o in offers(refusal(read, path))] == [
        len(names),
        3 * len(names),
    ]


def test_windows_never_cross_a_root(tmp_path, read):
    path = write(
        tmp_path / "a.h5", {"e1/x": np.arange(5), "e2/x": [9], "e3/x": np.arange(10, 14), "@k": 1}
    )
    examples = read(path, root="e*", window=3, stride=2, fields=["x", "$row", "/@k"])
    assert column(examples, "x").tolist() == [[0, 1, 2], [2, 3, 4], [10, 11, 12]]
    assert_same(examples[1], {"x": np.array([2, 3, 4]), "row": np.array([2, 3, 4]), "k": 1})
    late = read(path, root="e1", window=2, splits={"train": {"rows": "2:"}})
    assert column(late, "x").tolist() == [[2, 3], [3, 4]]


def test_flat_steps_and_their_episodes(tmp_path, read):
    path = write(
        tmp_path / "a.h5",
        {"x": np.arange(6), "terminals": [0, 1, 0, 0, 0, 0], "timeouts": [0, 0, 0, 0, 1, 0]},
    )
    assert len(read(path)) == 6
    episodes = read(path, episode_ends=["terminals", "timeouts"], fields=["x"])
    assert [episode["x"].tolist() for episode in episodes] == [[0, 1], [2, 3, 4], [5]]


def test_a_grid_goes_to_the_metadata(tmp_path, read, caplog):
    contents = {
        "tensor": noise((10, 5, 16)),
        "x-coordinate": np.linspace(0, 1, 16),
        "t-coordinate": np.arange(6),
        "nu": 0.1,
    }
    assert_same(
        read(write(tmp_path / "a.h5", contents)), [{"tensor": row} for row in contents["tensor"]]
    )
    assert read.info.metadata["t-coordinate"] == list(range(6)) and read.info.metadata["nu"] == 0.1
    assert "nu, t-coordinate, x-coordinate" in caplog.text


def test_other_axes(tmp_path, read):
    x = noise((3, 7, 2))
    with h5py.File(
        path := write(tmp_path / "a.h5", {"x": x, "y": np.arange(7)}, chunks=True), "r+"
    ) as file:
        file["x"].dims[1].label = file["y"].dims[0].label = "time"
    for axis in (1, -2, "time"):
        assert_same(read(path, axis=axis), [{"x": x[:, i], "y": i} for i in range(7)])
    fields = {
        "x": {"axis": 1, "select": "::-1, [1, 1]"},
        "y": "y",
        "all": {"path": "y", "axis": None},
    }
    assert_same(
        read(path, fields=fields)[2], {"x": x[::-1, 2][:, [1, 1]], "y": 2, "all": np.arange(7)}
    )


def test_a_dataset_for_each_example(tmp_path, read):
    contents = {f"data/trace_{i}": noise((6, 3), seed=i) for i in range(12)}
    path = write(
        tmp_path / "a.h5",
        contents | {f"{n}@kind": "quake" if i % 2 else "noise" for i, n in enumerate(contents)},
    )
    assert offers(refusal(read, path))[0] == {"root": "data/trace_*", "axis": None}
    examples = read(
        path, root="data/*", axis=None, fields={"kind": {"path": "@kind", "feature": "label"}}
    )
    assert_same(
        examples, [{"value": value, "kind": i % 2} for i, value in enumerate(contents.values())]
    )
    assert read.info.features["kind"].names == ["noise", "quake"]


def test_labels_keep_their_names_in_stock_tfds(tmp_path, read):
    path = write(tmp_path / "a.h5", {"y": [[0.0], [2], [-1]], "names": [b"a", b"b", b"c"]})
    fields = {
        "y": {"names": "names"},
        "odd": {"path": "y", "names": [" a", "", "b\nc"]},
        "n": {"path": "y", "feature": "label"},
    }
    assert column(read(path, fields=fields), "y").tolist() == [0, 2, -1]
    stock = tfds.builder_from_directory(next(tmp_path.glob("routes_0/*/*/1.0.0"))).info
    assert stock.features["y"].names == ["a", "b", "c"] and stock.features["n"].num_classes == 3
    assert stock.features["odd"].num_classes == 3 and stock.metadata["odd@names"] == [
        " a",
        "",
        "b\nc",
    ]
    builder = tfds.builder(
        "hdf5_generic", files=path, data_dir=tmp_path, fields={"y": {"names": ["a", "b"]}}
    )
    assert "classes are 0 to 1" in refusal(builder.download_and_prepare)


def test_raw_images(tmp_path, read):
    colour, grey = noise((3, 9, 8, 3), "u1"), noise((3, 9, 8), "u1")
    path = write(tmp_path / "a.h5", {"colour": colour, "grey": grey})
    examples = read(path, fields={name: {"feature": "image"} for name in ("colour", "grey")})
    assert_same(examples, [{"colour": c, "grey": g[..., None]} for c, g in zip(colour, grey)])


def test_clips_of_encoded_frames(tmp_path, read):
    clips = [noise((2, 8, 9, 3), "u1"), noise((3, 8, 9, 3), "u1", 1)]
    frames = [[np.frombuffer(picture(frame, "PNG"), "u1") for frame in clip] for clip in clips]
    path = write(
        tmp_path / "a.h5", {f"clip_{i}/frames": lists(own, "u1") for i, own in enumerate(frames)}
    )
    options = {"root": "clip_*", "fields": {"frames": {"feature": "image"}}}
    assert_same(column(read(path, axis=None, **options), "frames"), clips)
    assert_same(column(read(path, **options), "frames"), np.concatenate(clips))


def test_padded_jpeg_frames_pass_through(tmp_path, load):
    files = [picture(noise((8 * n, 8, 3), "u1"), "JPEG") for n in (1, 2)]
    padded = np.array([np.frombuffer(file.ljust(2000, b"\0"), "u1") for file in files])
    path, options = (
        write(tmp_path / "a.h5", {"cam": padded}),
        {"fields": {"cam": {"feature": "image"}}},
    )
    assert [
        e["cam"].numpy() for e in load(path, options, decoders={"cam": tfds.decode.SkipDecoding()})
    ] == files
    assert [tuple(e["cam"].shape) for e in load(path, options)] == [(8, 8, 3), (16, 8, 3)]


def test_text_in_rows_of_bytes_and_docs(tmp_path, read):
    path = write(
        tmp_path / "a.h5",
        {
            "t": np.array([[104, 105, 0]], "u1"),
            "v": [1.0],
            "v@units": "m/s",
            "v@long_name": "Speed",
        },
    )
    assert read(path, fields={"t": {"feature": "text"}, "v": "v"})[0]["t"] == b"hi"
    assert (
        read.info.features["v"].doc.desc == "Speed [m/s]" and read.info.metadata["v@units"] == "m/s"
    )


def test_five_thousand_files_with_few_descriptors(tmp_path):
    for number in range(5000):
        write(tmp_path / f"in/part_{number}.h5", {"x": [number, number], "s": [b"a", b"b"]})
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        import h5_tfds, tensorflow_datasets as tfds
        for streaming in (True, False):
            kwargs = {"files": "in", "streaming": streaming}
            source = tfds.data_source("hdf5_generic", data_dir="out", builder_kwargs=kwargs)
            found = [example["x"] for example in source["train"]]
            print(found == sorted(2 * list(range(5000))))
    """
    assert python(code, cwd=tmp_path).stdout.split() == ["True", "True"]
