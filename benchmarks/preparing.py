"""Preparing, and reading what was prepared."""

import contextlib
import functools
import io
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import h5py
import tensorflow_datasets as tfds

from benchmarks import baselines, streaming
from benchmarks.harness import check, drain, evict
from benchmarks.workloads import ALL, drawn
from h5_tfds.hdf5.reading import Session
from h5_tfds.prepare import statistics, tasks
from h5_tfds.prepare.build import Sharding

# The workload, our share of it, the hand-written builder's share, and the target.
CASES = [("raw", 0.5, 0.05, 15), ("gzip", 1, 0.25, 6), ("table", 0.25, 0.0015, 250)]
OTHERS = [("row", 0.5, 0.125, 1), ("auto", 0.5, 0.125, 1)]


def prepared(builder, **config):
    with contextlib.redirect_stdout(io.StringIO()):
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(**config))
    return builder


def count(builder):
    return builder.info.splits["train"].num_examples


def ours(path, folder, config=None, **options):
    return prepared(
        tfds.builder("hdf5_generic", files=path, data_dir=folder, **options), **config or {}
    )


def by_hand(path, folder, **config):
    return prepared(
        baselines.HandWritten(path=path, data_dir=folder, on_beam=bool(config)), **config
    )


def copied(path, folder, rows):
    folder.mkdir()
    shutil.copy(path, folder)
    return rows


def cases(bench, listed=CASES):
    for name, share, their_share, target in listed:
        for workload in bench.wanted([ALL[name]]):
            yield workload, bench.path(workload, share), bench.path(workload, their_share), target


def without_bookkeeping(build):
    with (
        mock.patch.multiple(statistics, of_block=lambda *_: {}, previews=lambda *_: {}),
        mock.patch.object(tasks.digest, "of_block", lambda *_: {}),
        mock.patch.object(tasks, "xxhash", mock.Mock(**{"xxh3_64.return_value": _NoHash()})),
    ):
        return build()


class _NoHash:
    def update(self, data):
        pass

    def hexdigest(self):
        return ""


def prepare(bench):
    """Preparing on local threads"""
    for workload, path, small, target in cases(bench, CASES + OTHERS):
        name, out = workload.name, bench.scratch()
        built = ours(path, out)
        check(
            built.as_dataset("train", batch_size=workload.batch), streaming.baseline(workload, path)
        )
        reset = functools.partial(bench.reset, path, int(built.info.dataset_size))
        contenders = {
            "ours": lambda path=path, out=out: count(ours(path, out)),
            "bare": lambda path=path, out=out: without_bookkeeping(lambda: count(ours(path, out))),
            "shuffled": lambda path=path, out=out: count(ours(path, out, preshuffle=True)),
            "hand": lambda small=small, out=out: count(by_hand(small, out)),
        }
        if name == "raw":
            contenders["copy"] = functools.partial(copied, path, out, count(built))
        rates = bench.race(contenders, reset)
        bench.note(name, rates["ours"], "hand-written builder", rates["hand"], target)
        if "copy" in rates:
            bench.note(name, rates["ours"], "copying the file", rates["copy"])
        if "hugging_face" in bench.peers:
            theirs = bench.peer(
                "hugging_face", "hugging_face_prepare", path if name == "table" else small
            )
            bench.note(
                name,
                rates["ours"],
                "Hugging Face datasets",
                theirs,
                3 if name in ("raw", "gzip") else 1,
            )
        plain = 1e6 / rates["ours"]
        bench.note(
            name, plain, "no statistics or checksums", 1e6 / rates["bare"], 1.25, "µs/row", True
        )
        bench.note(
            f"{name}, preshuffled",
            1e6 / rates["shuffled"],
            "a plain build",
            plain,
            2.5,
            "µs/row",
            True,
        )


def read_prepared(bench):
    """Reading prepared shards in batches"""
    config = tfds.ReadConfig(try_autocache=False)
    for workload, path, small, _ in cases(bench):
        if workload.name == "raw":  # Its shards are those of gzip.
            continue
        out = bench.scratch()
        large = ours(path, out)
        builders = {
            "ours": large,
            "stock": tfds.builder_from_directory(ours(small, out).data_dir),
            "hand": by_hand(small, out),
        }
        arguments = {"batch_size": workload.batch, "read_config": config}
        contenders = {
            key: drain(b.as_dataset("train", **arguments), count(b)) for key, b in builders.items()
        }
        contenders["shuffled"] = drain(
            large.as_dataset("train", shuffle_files=True, **arguments), count(large)
        )
        rates, name = bench.race(contenders), "table" if workload.name == "table" else "images"
        bench.note(name, rates["ours"], "stock TFDS", rates["stock"], 15 if name == "table" else 3)
        bench.note(f"{name}, shuffled", rates["shuffled"], "in order", rates["ours"], 0.7)
        bench.note(
            f"{name}, by stock TFDS", rates["stock"], "hand-written shards", rates["hand"], 1
        )


def read_prepared_variations(bench):
    """Reading prepared shards unbatched, sliced and from a cold page cache"""
    config = tfds.ReadConfig(try_autocache=False)
    for workload, _, path, _ in cases(bench, CASES[1:]):
        builder = ours(path, bench.scratch())
        readers = {"ours": builder, "stock": tfds.builder_from_directory(builder.data_dir)}
        for what, split, batch, before in [
            ("unbatched", "train[:3000]", None, lambda: None),
            ("sliced", "train[33%:50%]", workload.batch, lambda: None),
            ("cold", "train", workload.batch, functools.partial(evict, Path(builder.data_dir))),
        ]:
            size = builder.info.splits[split].num_examples
            contenders = {
                key: drain(reader.as_dataset(split, batch_size=batch, read_config=config), size)
                for key, reader in readers.items()
            }
            rates = bench.race(contenders, before)
            name = "table" if workload.name == "table" else "images"
            bench.note(f"{name}, {what}", rates["ours"], "stock TFDS", rates["stock"], 1)


def beam(bench):
    """Preparing on Beam's FnApiRunner"""
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    for workload, *_ in cases(bench):
        path = bench.path(workload, {"raw": 0.1, "gzip": 0.5, "table": 0.005}[workload.name])
        out = bench.scratch()
        contenders = {
            "ours": lambda path=path, out=out: count(
                ours(path, out, {"beam_runner": FnApiRunner()})
            ),
            "hand": lambda path=path, out=out: count(by_hand(path, out, beam_runner=FnApiRunner())),
        }
        size = int(ours(path, out).info.dataset_size)
        rates = bench.race(contenders, functools.partial(bench.reset, path, size))
        bench.note(workload.name, rates["ours"], "hand-written on Beam", rates["hand"], 10)
    seconds = []
    for shards in (10_000, 100_000):
        with h5py.File(path := bench.folder / "planned.h5", "w") as file:
            file.create_dataset("x", (4 * shards, 16), "f4", chunks=(2, 16), compression="lzf")[
                :
            ] = 1
        started = time.perf_counter()
        plan = tfds.builder("hdf5_generic", files=path, streaming=True).outline.plans["train"]
        assert (
            len([plan.part(rows, Session()) for rows in Sharding(shards, 1, 1).cut(plan, "train")])
            == shards
        )
        seconds.append(time.perf_counter() - started)
    bench.note("planning 100,000 shards", seconds[1], "a tenth as many", seconds[0], 12, "s", True)


def preshuffle(bench):
    """Preshuffling other shapes, on Beam, and at 10 GB"""
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    names = ("lzf", "compounds", "column", "strings", "volumes", "files")
    runs = [(workload, 0.5, "") for workload in (*map(ALL.get, names), *drawn(bench.seed))]
    runs += [(ALL[name], share, ", on Beam") for name, share, *_ in CASES]
    for workload, share, how in [*runs, (ALL["raw"], 2.75, ", 10 GB")]:
        if not bench.wanted([workload]):
            continue
        path, out = bench.path(workload, share), bench.scratch()

        def build(seed, path=path, out=out, how=how):
            config = {"beam_runner": FnApiRunner()} if "Beam" in how else {}
            return ours(path, out, config, preshuffle=seed)

        size = min(int(build(False).info.dataset_size), 2 << 30)
        rates = bench.race(
            {seed: lambda seed=seed, build=build: count(build(seed)) for seed in (False, True)},
            functools.partial(bench.reset, path, size),
        )
        what, (plain, shuffled) = workload.name + how, (1e6 / rate for rate in rates.values())
        bench.note(what, shuffled, "a plain build", plain, 2.5, "µs/row", True)


def libero_source():
    text = Path(__file__).parents[1].joinpath("docs/collection.md").read_text()
    return next(
        block for block in re.findall(r"```python\n(.*?)```", text, re.S) if "class Libero" in block
    )


def rlds(bench):
    """The LIBERO example as RLDS"""
    exec(libero_source(), names := {"__name__": __name__})
    path, out = bench.path(ALL["episodes"], 0.1), bench.scratch()
    builds = {
        "ours": lambda: prepared(names["Libero"](files=path, data_dir=out)),
        "hand": lambda: prepared(baselines.HandWrittenLibero(path=path, data_dir=out)),
    }
    steps = []
    for build in builds.values():
        episodes = [next(iter(e["steps"].batch(999))) for e in build().as_dataset("train")]
        steps.append(
            {
                (e["action"].numpy().tobytes(), e["observation"]["image"].numpy().tobytes())
                for e in episodes
            }
        )
    assert steps[0] == steps[1]
    rates = bench.race(
        {key: lambda build=build: count(build()) for key, build in builds.items()}, bench.scratch
    )
    bench.note("episodes", rates["ours"], "hand-written builder", rates["hand"], 2, "episodes/s")
