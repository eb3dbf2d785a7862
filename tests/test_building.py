"""Shards, Beam runners, and builds that meet with failure."""

import collections
import errno
import fcntl
import os
import pickle
import resource
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import apache_beam as beam
import numpy as np
import psutil
import pytest
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from loopback import dask_cluster, fn_api_on_loopback, running, wait_for
from spied import Spied
from support import ROOT, build, noise, refusal, tree_of, write, ys

import h5_tfds
from h5_tfds.catalog.entries import Catalog
from h5_tfds.catalog.prune import prune
from h5_tfds.cli.main import main
from h5_tfds.hdf5.reading import Session

WITH_TESTS = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
SHARDS = "*.*record-*"


@pytest.fixture
def rows(tmp_path):
    return write(
        tmp_path / "rows.h5",
        {"x": noise((800, 100)), "y": np.arange(800)},
        chunks=True,
        compression="gzip",
    )


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes").mkdir()
    return tmp_path / "notes"


def on_dask(address):
    return {
        "beam_options": PipelineOptions(["--runner=DaskRunner", f"--dask_client_address={address}"])
    }


def test_shard_counts_and_sizes(tmp_path, data_dir):

    path = write(tmp_path / "a.h5", {"x": noise((1000, 250))}, chunks=(30, 250), compression="gzip")
    lengths = (
        build(data_dir / "a", {"num_shards": 7}, files=path).info.splits["train"].shard_lengths
    )
    assert len(lengths) == 7 and set(lengths[:-1]) <= {120, 150}
    assert (
        build(data_dir / "b", {"num_shards": 1000}, files=path).info.splits["train"].shard_lengths
        == [1] * 1000
    )
    for name, config in {
        "c": {"max_shard_size": 200_000},
        "d": {"min_shard_size": 150_000},
    }.items():
        build(data_dir / name, config, files=path)
        sizes = list(map(len, tree_of(data_dir / name, SHARDS).values()))
        assert len(sizes) > 3 and config.get("min_shard_size", 0) < min(sizes)
        assert max(sizes) <= config.get("max_shard_size", 300_000)
    assert "more than the 1000" in refusal(build, data_dir, {"num_shards": 1001}, files=path)


def test_shards_balance_bytes_and_tasks_carry_only_their_part(tmp_path, data_dir):
    for number in range(40):
        write(
            tmp_path / f"in/{number}.h5",
            {"x": noise((100, 4000 if number < 2 else 10))},
            compression="gzip",
        )
    builder = build(data_dir, {"num_shards": 4}, files=tmp_path / "in")
    assert all(n < 80 for n in builder.info.splits["train"].shard_lengths[:3])
    plan = builder.outline.plans["train"]
    part = pickle.dumps(plan.part(range(500, 550), Session()))
    assert b"/5.h5" in part and b"/6.h5" not in part


def test_every_runner_writes_the_same_bytes(tmp_path, data_dir, notes, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", WITH_TESTS["PYTHONPATH"])
    contents = {"x": noise((2400, 8000)), "y": np.arange(2400)}
    path = write(tmp_path / "a.h5", contents, chunks=True, shuffle=True)
    splits = {"train": {"rows": ":1600"}, "test": {"rows": "1600:"}}
    options = {
        "cls": Spied,
        "notes": notes,
        "files": path,
        "splits": splits,
        "file_format": ["tfrecord", "array_record"],
    }

    def shards(name, config, **more):
        """The shards, and the other processes that wrote them."""
        for note in notes.iterdir():
            note.unlink()
        builder = build(data_dir / name, {"num_shards": 8, **config}, **options | more)
        assert sorted(ys(builder, "train+test")) == list(range(2400))
        found = [note.name.split(".") for note in notes.iterdir()]
        assert len(found) == len({y for y, *_ in found}) == 24
        return tree_of(data_dir / name, SHARDS), {int(pid) for _, pid, _ in found} - {os.getpid()}

    in_order, shuffled = shards("threads", {})[0], shards("threads-shuffled", {}, preshuffle=1)[0]
    assert len(in_order) == 32 and in_order != shuffled
    flags = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    with fn_api_on_loopback():
        found, workers = shards(
            "fn", {"beam_runner": FnApiRunner(), "beam_options": PipelineOptions(flags)}
        )
    assert found == in_order and len(workers) == 2
    assert shards("fn-shuffled", {"beam_runner": FnApiRunner()}, preshuffle=1)[0] == shuffled
    with dask_cluster() as (address, processes):
        assert shards("dask-shuffled", on_dask(address), preshuffle=1)[0] == shuffled
        options["file_format"] = "tfrecord"  # Checksumming an ArrayRecord reads it back.

        def bytes_read():
            return sum(
                psutil.Process(process.pid).io_counters().read_chars for process in processes
            )

        before = bytes_read()
        found, workers = shards("dask", on_dask(address))
        assert len(found) == 16 and found.items() <= in_order.items()
        assert workers == {process.pid for process in processes}
        assert 0.95 < (bytes_read() - before) / os.path.getsize(path) < 1.2


def test_a_workers_error_reaches_the_driver(tmp_path, data_dir):
    path = write(tmp_path / "a.h5", {"y": [0, 5]})
    fields = {"y": {"names": ["a", "b"]}}
    assert "a.h5: /y holds 5" in refusal(
        build, data_dir, {"beam_runner": FnApiRunner()}, files=path, fields=fields
    )
    assert not tree_of(data_dir)


def test_the_command_takes_beams_flags(rows, data_dir):
    assert (
        main(
            [
                "build",
                rows,
                "--name",
                "rows",
                "--data-dir",
                str(data_dir),
                "--runner=FnApiRunner",
                "--direct_num_workers",
                "1",
            ]
        )
        == 0
    )
    assert len(tfds.load("rows", data_dir=data_dir)["train"]) == 800


def test_the_beam_source(rows):
    with beam.Pipeline(FnApiRunner()) as pipeline:
        examples = pipeline | h5_tfds.ReadFromHdf5(rows, fields=["y"])
        assert_that(
            examples | beam.Map(lambda example: int(example["y"])), equal_to(list(range(800)))
        )


DRIVER = """
import sys, tensorflow_datasets as tfds, spied
config = tfds.download.DownloadConfig(num_shards=8, download_mode=tfds.GenerateMode(sys.argv[4]))
builder = spied.Spied(files=sys.argv[1], data_dir=sys.argv[2], notes=sys.argv[3])
builder.download_and_prepare(download_config=config)
"""
REUSE, REBUILD = tfds.GenerateMode.REUSE_DATASET_IF_EXISTS, tfds.GenerateMode.REUSE_CACHE_IF_EXISTS


def driver(rows, data_dir, notes, mode=REUSE):
    return running("-c", DRIVER, rows, data_dir, notes, mode.value, env=WITH_TESTS)


def finished(data_dir):
    return {path.name: path.stat().st_ino for path in data_dir.glob(".h5_tfds/*/*/dataset/*")}


def visits(notes):
    return collections.Counter(int(note.name.partition(".")[0]) for note in notes.glob("[0-9]*"))


def assert_resumed(builder, kept):
    assert ys(builder) == list(range(800))
    assert kept and all(
        Path(builder.data_dir, name).stat().st_ino == inode for name, inode in kept.items()
    )


@pytest.mark.parametrize("mode", [REUSE, REBUILD], ids=["first build", "rebuild"])
def test_a_killed_driver(rows, data_dir, notes, mode):
    if mode == REBUILD:
        build(data_dir, {"num_shards": 2}, Spied, files=rows, notes=notes)
    earlier = tree_of(data_dir / "spied")
    (notes / "hold_700").touch()
    with driver(rows, data_dir, notes, mode) as process:
        wait_for(lambda: len(list(data_dir.glob(".h5_tfds/*/*/receipts/*"))) == 7)
        assert prune(data_dir, delete=True) == []
        process.send_signal(signal.SIGKILL)
    assert tree_of(data_dir / "spied") == earlier and len(Catalog.read(data_dir).entries) == (
        mode == REBUILD
    )
    assert [leftover.reason for leftover in prune(data_dir, delete=False)] == [
        "an abandoned build of spied/1.0.0"
    ]
    (notes / "hold_700").unlink()
    kept, before = finished(data_dir), visits(notes)
    assert_resumed(
        build(data_dir, {"num_shards": 8, "download_mode": mode}, Spied, files=rows, notes=notes),
        kept,
    )
    assert visits(notes) - before == {700: 1} and len(tree_of(data_dir, SHARDS)) == 8


def test_a_killed_dask_worker(rows, data_dir, notes):
    (notes / "hold_400").touch()
    with dask_cluster(env=WITH_TESTS) as (address, _), ThreadPoolExecutor(1) as pool:
        building = pool.submit(
            build, data_dir, {"num_shards": 8, **on_dask(address)}, Spied, files=rows, notes=notes
        )
        wait_for(lambda: visits(notes)[400] and finished(data_dir))
        os.kill(int(next(notes.glob("400.*")).name.split(".")[1]), signal.SIGKILL)
        kept = finished(data_dir)
        assert not (data_dir / "spied").exists()
        (notes / "hold_400").unlink()
        assert_resumed(building.result(200), kept)
    assert visits(notes) == {y: 1 + (y == 400) for y in range(0, 800, 100)}


def test_a_full_disk(tmp_path, data_dir):
    h5_tfds.configure(threads=1)
    texts = np.array([b"x" * (1 if y < 760 or y > 770 else 50_000) for y in range(800)], object)
    path = write(tmp_path / "a.h5", {"y": np.arange(800), "text": texts})
    options = {"files": path, "dataset_name": "texts"}
    build(data_dir, **options)
    earlier, config = tree_of(data_dir / "texts"), {"num_shards": 8, "download_mode": REBUILD}
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limit[1]))
    try:
        message = refusal(build, data_dir, config, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert "File too large" in message and tree_of(data_dir / "texts") == earlier
    kept = finished(data_dir)
    assert_resumed(build(data_dir, config, **options), kept)


def test_two_builds_at_once(rows, data_dir, notes):
    (notes / "hold_700").touch()
    with driver(rows, data_dir, notes) as first, ThreadPoolExecutor(1) as pool:
        wait_for(lambda: visits(notes)[700])
        second = Spied(files=rows, data_dir=data_dir, notes=notes)
        waiting = pool.submit(second.download_and_prepare)
        (notes / "hold_700").unlink()
        assert first.wait(120) == 0 and waiting.result(120) is None
    assert ys(second) == list(range(800)) and set(visits(notes).values()) == {1}


def test_two_builds_at_once_on_a_disk_without_locks(rows, data_dir, notes, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    (notes / "hold_700").touch()
    with ThreadPoolExecutor(2) as pool:
        builds = []
        for count in (1, 2):
            builds.append(
                pool.submit(build, data_dir, {"num_shards": 8}, Spied, files=rows, notes=notes)
            )
            wait_for(lambda count=count: visits(notes)[700] == count)
        (notes / "hold_700").unlink()
        assert all(ys(one.result(120)) == list(range(800)) for one in builds)


def test_a_source_that_changes_after_it_was_read(tmp_path, data_dir, notes):
    for number in range(2):
        write(tmp_path / f"in/{number}.h5", {"y": np.arange(100) + 100 * number})
    (notes / "hold_100").touch()
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(
            refusal, build, data_dir, {"num_shards": 2}, Spied, files=tmp_path / "in", notes=notes
        )
        wait_for(lambda: finished(data_dir))
        write(tmp_path / "in/0.h5", {"y": np.arange(100)[::-1]})
        (notes / "hold_100").unlink()
        assert "0.h5: the file changed" in building.result(120)
    assert not tree_of(data_dir)


def test_a_source_that_is_missing_for_a_while(tmp_path, data_dir):
    h5_tfds.configure(threads=1)
    (link := tmp_path / "b.h5").symlink_to(write(tmp_path / "mount/b.h5", {"y": [1]}))
    options = {"files": [write(tmp_path / "a.h5", {"y": [0]}), link]}
    builder = tfds.builder("hdf5_generic", data_dir=data_dir, **options)
    (tmp_path / "mount").rename(tmp_path / "away")
    config = tfds.download.DownloadConfig(num_shards=2)
    assert "is not now" in refusal(builder.download_and_prepare, download_config=config)
    assert len(finished(data_dir)) == 1
    (tmp_path / "away").rename(tmp_path / "mount")
    assert ys(build(data_dir, {"num_shards": 2}, **options)) == [0, 1]


def test_a_data_dir_that_links_to_nothing(rows, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "scratch")
    for data_dir in (link, link / "below"):
        assert f"a link to {tmp_path}/scratch, which" in refusal(build, data_dir, files=rows)


def test_a_dataset_whose_folder_links_to_another_disk(rows, data_dir):
    data_dir.mkdir()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        (data_dir / "d").symlink_to(other)
        for shards in (2, 3):
            config = {"num_shards": shards, "download_mode": REBUILD}
            assert ys(build(data_dir, config, files=rows, dataset_name="d")) == list(range(800))
            assert os.listdir(other) == ["1.0.0"] and len(tree_of(other, SHARDS)) == shards
