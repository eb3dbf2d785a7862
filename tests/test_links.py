"""Links, virtual datasets and external storage: read when they stay in the folder, else refused."""

import h5py
import numpy as np
import pytest
from support import assert_same, column, refusal, write

import h5_tfds

VALUES = np.arange(12).reshape(4, 3)


def refer(kind, path, target):
    """Writes a file whose /x is VALUES, held in `target`, and makes the target if asked to."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(target, "/x")
        elif kind == "virtual":
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[:] = h5py.VirtualSource(target, "x", VALUES.shape)
            file.create_virtual_dataset("x", layout)
        else:
            file.create_dataset(
                "x", VALUES.shape, VALUES.dtype, external=[(target, 8, 40), (target, 48, 56)]
            )
    return path


def hold(kind, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(8) + VALUES.tobytes()) if kind == "storage" else write(
        path, {"x": VALUES}
    )


KINDS = pytest.mark.parametrize("kind", ["link", "virtual", "storage"])


@KINDS
def test_targets_in_the_folder_are_read(tmp_path, read, kind):
    hold(kind, tmp_path / "parts" / "t")
    assert_same(column(read(refer(kind, tmp_path / "a.h5", "parts/t")), "x"), VALUES)


@KINDS
def test_a_missing_target_is_never_zeros(tmp_path, read, kind):
    path = refer(kind, tmp_path / "a.h5", "gone.bin")
    assert "gone.bin is missing" in refusal(read, path)
    assert "gone.bin is missing" in refusal(h5_tfds.read_hdf5, path, "x")


@KINDS
@pytest.mark.parametrize("way", ["relative", "absolute", "symlink"])
def test_targets_outside_need_permission(tmp_path, read, kind, way):
    hold(kind, secret := tmp_path / "in_private" / "t")
    target = {"relative": "../in_private/t", "absolute": str(secret), "symlink": "near"}[way]
    path = refer(kind, tmp_path / "in" / "a.h5", target)
    (tmp_path / "in" / "near").symlink_to(secret)
    assert f"{target} lies outside" in refusal(read, path)
    assert "allow_external" in refusal(h5_tfds.read_hdf5, path, "x")
    assert_same(column(read(path, allow_external=[secret.parent]), "x"), VALUES)


def test_an_outside_target_behind_other_links(tmp_path, read):
    hold("link", tmp_path / "t")
    refer("link", tmp_path / "in" / "b.h5", "../t")
    refer("virtual", tmp_path / "in" / "c.h5", "b.h5")
    path = write(
        tmp_path / "in" / "a.h5", {"g": h5py.ExternalLink("c.h5", "/"), "y": h5py.SoftLink("/g/x")}
    )
    assert "lies outside" in refusal(read, path, fields=["y"])


def test_short_targets(tmp_path, read):
    (tmp_path / "raw").write_bytes(bytes(50))
    assert "truncated" in refusal(read, refer("storage", tmp_path / "a.h5", "raw"))
    write(tmp_path / "b.h5", {"x": VALUES[:2]})
    assert "not the shape" in refusal(read, refer("virtual", tmp_path / "a.h5", "b.h5"))
    assert "lead back" in refusal(read, refer("virtual", tmp_path / "a.h5", "."))


def test_virtual_mappings_equal_h5py(tmp_path, read):
    write(tmp_path / "s.h5", {"x": VALUES * 30, "y": np.arange(6)}, chunks=True, compression="gzip")
    x, y = (h5py.VirtualSource("s.h5", name, shape) for name, shape in (("x", (4, 3)), ("y", (6,))))
    layout = h5py.VirtualLayout((12, 3), "u1")
    layout[0:8:2], layout[1], layout[3:8:2, 1], layout[9:11] = x, y[::2], x[1:, 2], y
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=9)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][()]
    assert_same(column(read(tmp_path / "a.h5"), "x"), expected)
    assert_same(h5_tfds.read_hdf5(tmp_path / "a.h5", "x", [3, 1], [10, 3]), expected[3:10, 1:3])


def test_a_virtual_dataset_of_numbered_files(tmp_path, read):
    for number in range(3):
        write(tmp_path / f"s{number}.h5", {"x": VALUES + number})
    space = h5py.h5s.create_simple((0, 3), (h5py.h5s.UNLIMITED, 3))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (4, 1), (4, 3))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, b"s%b.h5", b"x", h5py.h5s.create_simple((4, 3)))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I64LE, space, creation)
    assert_same(
        column(read(tmp_path / "a.h5"), "x"), np.concatenate([VALUES + n for n in range(3)])
    )
