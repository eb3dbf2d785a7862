"""The global shuffle: its order, the space that it takes, and how it resumes."""

import os
import pickle
import shutil
import types

import numpy as np
import pytest
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from support import assert_same, build, column, noise, plain, refusal, tree_of, write, ys

import h5_tfds
from h5_tfds.errors import StorageError
from h5_tfds.hdf5.reading import Session
from h5_tfds.prepare import runners, shuffle, spill, tasks
from h5_tfds.prepare.permutation import Permutation
from h5_tfds.records.wire import Records

SHARDS = "*.tfrecord-*"
TWO_PASSES, THREE_PASSES = shuffle.Medium(1, 1 << 40, 8), shuffle.Medium(1 << 40, 0, 8)


@pytest.mark.parametrize("strings", [False, True])
def test_preshuffle_keeps_large_records_whole(tmp_path, data_dir, monkeypatch, strings):
    monkeypatch.setattr(spill, "BUCKET_BYTES", 2_000_000)
    x, y = noise((2500, 1100)), np.arange(2500)
    path = write(tmp_path / "a.h5", {"x": x, "y": y, **({"s": y.astype("S")} if strings else {})})
    builder = build(data_dir, {"num_shards": 2}, files=path, preshuffle=True)
    found = plain(tfds.builder_from_directory(builder.data_dir).as_dataset("train", batch_size=-1))
    assert sorted(found["y"]) == y.tolist() != found["y"].tolist()
    assert_same(found["x"], x[found["y"]])


@pytest.mark.parametrize("strings", [False, True])
def test_preshuffle_is_one_permutation_however_it_is_cut(
    tmp_path, data_dir, monkeypatch, caplog, strings
):
    y = np.arange(3000)
    path = write(
        tmp_path / "a.h5", {"y": y, "label": y // 300, **({"s": y.astype("S")} if strings else {})}
    )
    build(data_dir / "plain", files=path)
    assert "sorted by label" in caplog.text and "preshuffle" in caplog.text
    order = ys(builder := build(data_dir / "a", files=path, preshuffle=7))
    assert sorted(order) == y.tolist() and len({n // 300 for n in order[:60]}) == 10
    stock = plain(tfds.builder_from_directory(builder.data_dir).as_dataset("train[:50]"))
    assert (
        column(stock, "y").tolist() == order[:50]
        and (column(stock, "y") // 300 == column(stock, "label")).all()
    )
    assert ys(build(data_dir / "a", files=path, preshuffle=True)) != order
    for name, medium in (("b", TWO_PASSES), ("c", THREE_PASSES)):
        monkeypatch.setattr(spill, "BUCKET_BYTES", 5000)
        monkeypatch.setattr(shuffle, "DISK", medium)
        assert ys(build(data_dir / name, {"num_shards": 7}, files=path, preshuffle=7)) == order
    assert not list(data_dir.rglob(".h5_tfds"))


@pytest.mark.parametrize(
    ("count", "first"),
    [
        (10, [4, 7, 6]),
        (800, [373, 747, 257]),
        (10**6, [257903, 360849, 634152]),
        (10**10, [4033931194, 6906367719, 967563506]),
    ],
)
def test_a_seed_keeps_its_order_from_release_to_release(count, first):
    assert Permutation(count, "7 train")(np.arange(3)).tolist() == first


def test_any_count_is_permuted_and_dealt_to_the_shards_whole():
    random = np.random.default_rng(0)
    for count in [1, 2, 255, 256, 257, *random.integers(3, 5000, 40).tolist()]:
        positions = Permutation(count, "seed")(np.arange(count))
        assert sorted(positions) == list(range(count))
        shards, size = int(random.integers(1, count + 1)), int(10 ** random.uniform(3, 11))
        gathers = shuffle.Shuffle.of("train", 0, count, size, shards, shuffle.DISK).gathers
        buckets = gathers[0].buckets.of(positions)
        assert len(gathers) == shards and sum(map(len, gathers)) == count
        for gather in gathers[:: shards // 20 + 1]:
            held = (buckets >= gather.wanted.start) & (buckets < gather.wanted.stop)
            assert sorted(positions[held]) == list(gather.buckets.positions(gather.wanted))


@pytest.mark.parametrize("seed", range(20))
def test_records_of_any_sizes_are_moved_whole(seed):
    random = np.random.default_rng(seed)
    sizes = (2 ** random.uniform(4, 14, random.integers(1, 200))).astype(int)
    sizes[: random.integers(2) * len(sizes)] = sizes[0]
    records, places = list(map(random.bytes, sizes)), random.permutation(len(sizes))
    parts = [
        Records(np.frombuffer(b"".join(records[part]), np.uint8), sizes[part])
        for part in (slice(seed), slice(seed, None))
    ]
    moved = Records.placed(parts, places, Session())
    assert list(map(bytes, moved.views())) == [records[i] for i in np.argsort(places)]


def test_a_large_split_takes_more_passes_than_a_small_one(tmp_path, data_dir, monkeypatch):
    splits = {"train": {"rows": "100:"}, "test": {"rows": ":100"}}
    options = {"files": write(tmp_path / "a.h5", {"y": np.arange(9000)}), "splits": splits}
    expected = build(data_dir / "a", preshuffle=True, **options)
    monkeypatch.setattr(spill, "BUCKET_BYTES", 5000)
    monkeypatch.setattr(shuffle, "DISK", THREE_PASSES._replace(few_reads=10))
    assert ys(build(data_dir / "b", preshuffle=True, **options), "all") == ys(expected, "all")


@pytest.mark.parametrize(
    ("size", "shards", "refined"),
    [(1 << 20, 16, False), (1 << 20, 1024, True), (30 << 30, 256, False), (40 << 30, 512, True)],
)
def test_another_pass_takes_the_place_of_many_small_reads(size, shards, refined):
    assert (
        bool(shuffle.Shuffle.of("train", 0, 10**6, size, shards, shuffle.DISK).refinements)
        == refined
    )


class Thinned(h5_tfds.Hdf5Builder):
    def transform(self, example):
        return None if example["y"] % example["step"] else example


@pytest.mark.parametrize("step", [3, 2000])
def test_examples_that_a_hook_drops_leave_the_others_in_order(shuffled, data_dir, tmp_path, step):
    path = write(tmp_path / "b.h5", {"y": np.arange(3000), "step": np.full(3000, step)})
    options = {"config": {"num_shards": 16}, "files": path, "preshuffle": True}
    kept = [y for y in ys(build(data_dir, **options)) if not y % step]
    assert ys(build(data_dir, cls=Thinned, **options)) == kept


@pytest.fixture(params=[TWO_PASSES, THREE_PASSES], ids=["two passes", "three passes"])
def shuffled(request, tmp_path, monkeypatch):
    """Builds 16 shards on one thread. `before` is called with each task's name."""
    h5_tfds.configure(threads=1)
    monkeypatch.setattr(spill, "BUCKET_BYTES", 50_000)
    monkeypatch.setattr(spill, "HELD_BYTES", 1)
    monkeypatch.setattr(shuffle, "DISK", request.param)
    path = write(tmp_path / "a.h5", {"x": noise((3000, 250)), "y": np.arange(3000)})
    run = tasks.Task.__call__

    def call(folder, before=lambda name: None, **config):
        def spied(task, given):
            before(task.name)
            run(task, given)

        monkeypatch.setattr(tasks.Task, "__call__", spied)
        build(folder, {"num_shards": 16, **config}, files=path, preshuffle=True)
        return tree_of(folder, SHARDS)

    return call


def failing_at(last):
    def before(name):
        if name == last:
            raise StorageError("No space left on device.")

    return before


def test_the_shuffle_takes_little_more_space_than_the_shards(shuffled, data_dir):
    used = []
    shards = shuffled(data_dir, lambda _: used.append(sum(map(len, tree_of(data_dir).values()))))
    assert 1 < max(used) / sum(map(len, shards.values())) < 1.25


@pytest.mark.parametrize("config", [{}, {"beam_runner": FnApiRunner()}], ids=["threads", "Beam"])
def test_a_failed_shuffle_resumes_without_the_piles_it_has_read(shuffled, data_dir, config):
    expected, ran = shuffled(data_dir / "a"), []
    assert "No space" in refusal(shuffled, data_dir / "b", failing_at("train.shard.11"))
    assert shuffled(data_dir / "b", ran.append, **config) == expected
    assert sorted(ran) == [f"train.shard.{i}" for i in range(11, 16)]


@pytest.mark.parametrize("lost", ["dataset/*-00002-of-*", "spill/train.*.[0-9]"])
def test_files_lost_from_a_failed_shuffle_are_made_again(shuffled, data_dir, lost):
    expected, ran = shuffled(data_dir / "a"), []
    refusal(shuffled, data_dir / "b", failing_at("train.shard.11"))
    max((data_dir / "b").glob(f".h5_tfds/*/*/{lost}")).write_bytes(b"")
    assert shuffled(data_dir / "b", ran.append) == expected
    assert any(".spill." in name for name in ran) and "train.shard.3" not in ran


def test_a_file_that_a_power_cut_left_blank_loses_no_examples(shuffled, data_dir):
    refusal(shuffled, data_dir, failing_at("train.shard.11"))
    path = max(data_dir.glob(".h5_tfds/*/*/spill/train.*.[0-9]"), key=os.path.getmtime)
    path.write_bytes(bytes(path.stat().st_size))
    assert "lack examples" in refusal(shuffled, data_dir)
    assert shuffled(data_dir) == shuffled(data_dir / "again")


def test_reads_and_writes_may_come_up_short(shuffled, data_dir, monkeypatch):
    expected, preadv, writev = shuffled(data_dir / "a"), os.preadv, os.writev
    monkeypatch.setattr(os, "writev", lambda file, views: writev(file, [views[0][:3]]))
    monkeypatch.setattr(
        os,
        "preadv",
        lambda file, views, at: preadv(file, [views[0][:3]] if views[1:] else views, at),
    )
    assert shuffled(data_dir / "b") == expected


def test_a_failed_shuffle_resumes_in_the_space_that_is_left(shuffled, data_dir, monkeypatch):
    refusal(shuffled, data_dir, failing_at("train.shard.0"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=1_000_000))
    assert len(shuffled(data_dir)) == 16


def test_a_duplicate_task_may_outlive_its_pile(shuffled, data_dir, monkeypatch):
    expected, on_threads, late = shuffled(data_dir / "a"), runners.on_threads, []

    def twice(left, staging, progress, finished):
        """The second copy of the first task starts first, and reads when all others are done."""
        late.append(lambda: on_threads(left, staging, progress, finished))
        runners.run_packed(pickle.dumps(left[0]), staging)

    monkeypatch.setattr(runners, "on_threads", twice)
    assert shuffled(data_dir / "b", lambda _: late and late.pop()()) == expected
