"""Sources and data_dirs behind URLs, on loopback."""

import http.server
import json
import logging
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from loopback import s3_server
from support import assert_same, column, noise, plain, refusal, tree_of, write

import h5_tfds
from h5_tfds.cli.main import main

X = noise((3000, 2000))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remote")
    write(
        folder / "big.h5",
        {"x": X, "y": np.arange(3000)[:, None].repeat(2000, 1).astype("i2")},
        chunks=(20, 2000),
        compression="lzf",
    )
    for number in range(40):
        write(folder / f"part_{number}.h5", {"y": [number], "name": [f"n{number}"]})
    layout = h5py.VirtualLayout((2,), "i8")
    layout[0], layout[1] = (h5py.VirtualSource(f"part_{n}.h5", "y", (1,)) for n in (5, 6))
    with h5py.File(folder / "links.h5", "w") as file:
        file.create_virtual_dataset("y", layout)
        file["name"] = h5py.ExternalLink("part_3.h5", "name")
        file["secret"] = h5py.ExternalLink("../secret.h5", "x")
    return folder


@pytest.fixture(scope="module")
def s3(files):
    with s3_server() as store:
        store.put(f"{files}/", "bucket/in/", recursive=True)
        yield store


@pytest.fixture
def web(files):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, query = self.path[1:].partition("?")
            if query != "token=s3cr3t%2B":
                return self.send_error(403)
            data = (files / name).read_bytes()
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = data[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(data)}")
            self.send_header("Content-Length", len(part))
            self.end_headers()
            self.wfile.write(part)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_streaming_from_s3(s3):
    assert_same(h5_tfds.HDF5Dataset("s3://bucket/in/big.h5", -1)["x"], X)
    parts = plain(h5_tfds.HDF5Dataset("s3://bucket/in/part_*.h5", shuffle_files=True))
    assert sorted((e["y"], e["name"]) for e in parts) == [(n, b"n%d" % n) for n in range(40)]
    assert h5_tfds.read_hdf5("s3://bucket/in/links.h5", "y").numpy().tolist() == [5, 6]
    assert h5_tfds.read_hdf5("s3://bucket/in/links.h5", "name") == [b"n3"]
    assert "lies outside" in refusal(h5_tfds.read_hdf5, "s3://bucket/in/links.h5", "secret")
    assert "no such file" in refusal(h5_tfds.HDF5Dataset, "s3://bucket/in/nothing.h5")


def test_one_example_transfers_little(s3, files, monkeypatch):
    s3.cp("bucket/in/big.h5", "bucket/fresh.h5")
    call, sizes = type(s3)._call_s3, []

    async def counted(self, method, *args, **kwargs):
        reply = await call(self, method, *args, **kwargs)
        sizes.append(reply["ContentLength"] if method == "get_object" else 0)
        return reply

    monkeypatch.setattr(type(s3), "_call_s3", counted)
    (example,) = h5_tfds.HDF5Dataset("s3://bucket/fresh.h5", split="train[1234:1235]", fields=["x"])
    assert_same(example["x"], X[1234])
    assert 0 < sum(sizes) < os.path.getsize(files / "big.h5") / 20


def test_a_replaced_object_is_an_error(s3):
    s3.cp("bucket/in/part_1.h5", "bucket/changing.h5")
    source = tfds.builder(
        "hdf5_generic", files="s3://bucket/changing.h5", streaming=True
    ).as_data_source("train")
    s3.cp("bucket/in/part_2.h5", "bucket/changing.h5")
    assert "the file changed" in refusal(source.__getitem__, 0)


def test_preparing_from_and_to_s3(s3, tmp_path, capsys):
    def build(
        version, runner=None, mode=tfds.GenerateMode.REUSE_DATASET_IF_EXISTS, shards=3, **options
    ):
        options |= {"files": "s3://bucket/in/big.h5", "dataset_name": "big", "version": version}
        builder = tfds.builder("hdf5_generic", data_dir="s3://bucket/out", **options)
        config = tfds.download.DownloadConfig(
            num_shards=shards, beam_runner=runner, download_mode=mode
        )
        builder.download_and_prepare(download_config=config)
        return builder.as_dataset("train", batch_size=-1)

    with ThreadPoolExecutor(2) as pool:
        for batch in pool.map(build, ["1.0.0", "1.0.0"]):
            assert_same(batch["x"], X)
    assert_same(build("1.0.0", mode=tfds.GenerateMode.FORCE_REDOWNLOAD, shards=2)["x"], X)
    assert len(s3.glob("bucket/out/big/1.0.0/*.tfrecord-*")) == 2
    shuffled = build("1.1.0", FnApiRunner(), preshuffle=True)
    assert_same(shuffled["x"], X[shuffled["y"][:, 0].numpy()])
    assert "never changes" in refusal(build, "1.0.0", fields=["x"])
    for action in (["verify", "--sources"], ["prune"], ["list", "--json"]):
        capsys.readouterr()
        assert main(["catalog", *action, "--data-dir", "s3://bucket/out"]) == 0
    assert [entry["version"] for entry in json.loads(capsys.readouterr().out)["datasets"]] == [
        "1.0.0",
        "1.1.0",
    ]
    s3.get("bucket/out/big", str(tmp_path / "big"), recursive=True)
    assert_same(
        column(plain(tfds.load("big:1.0.0", split="train[:5]", data_dir=tmp_path)), "x"), X[:5]
    )
    assert not any(b"dummy-" in data for data in tree_of(tmp_path).values())


def test_no_credential_is_stored_or_shown(web, data_dir, caplog, capsys):
    caplog.set_level(logging.INFO)
    url = f"{web}/part_7.h5?token=s3cr3t%2B".replace("://", "://user:s3cr3t@")
    loaded = tfds.load(
        "hdf5_generic", split="train", data_dir=data_dir, builder_kwargs={"files": url}
    )
    assert plain(loaded) == [{"y": 7, "name": b"n7"}]
    assert main(["inspect", url]) == 0
    message = refusal(tfds.load, "hdf5_generic", builder_kwargs={"files": url + "x"})
    assert "403" in message and "part_7.h5" in message
    texts = [message, caplog.text, *capsys.readouterr(), *map(str, tree_of(data_dir).items())]
    assert not any("s3cr3t" in text for text in texts)
