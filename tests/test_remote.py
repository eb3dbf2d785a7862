"""Sources and data_dirs behind URLs, on loopback."""

import contextlib
import http.server
import json
import logging
import os
import re
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import h5py
import numpy as np
import pytest
import tensorflow_datasets as tfds
import trustme
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from loopback import gcs_server, s3_server
from support import assert_same, build, column, noise, plain, python, refusal, tree_of, write, ys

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


@pytest.fixture(scope="module", params=["s3://bucket", "gs://bucket"])
def bucket(request):
    return request.param


@pytest.fixture(scope="module")
def store(files, bucket):
    with s3_server() if bucket.startswith("s3") else gcs_server() as store:
        store.put(f"{files}/", "bucket/in/", recursive=True)
        yield store


@contextlib.contextmanager
def web_server(files, tls=None):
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
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def web(files):
    with web_server(files) as url:
        yield url


def test_streaming_from_a_store(store, bucket):
    assert_same(h5_tfds.HDF5Dataset(f"{bucket}/in/big.h5", -1)["x"], X)
    parts = plain(h5_tfds.HDF5Dataset(f"{bucket}/in/part_*.h5", shuffle_files=True))
    assert sorted((e["y"], e["name"]) for e in parts) == [(n, b"n%d" % n) for n in range(40)]
    assert h5_tfds.read_hdf5(f"{bucket}/in/links.h5", "y").numpy().tolist() == [5, 6]
    assert h5_tfds.read_hdf5(f"{bucket}/in/links.h5", "name") == [b"n3"]
    assert "lies outside" in refusal(h5_tfds.read_hdf5, f"{bucket}/in/links.h5", "secret")
    assert "no such file" in refusal(h5_tfds.HDF5Dataset, f"{bucket}/in/nothing.h5")


def test_one_example_transfers_little(store, bucket, files, monkeypatch):
    store.cp("bucket/in/big.h5", "bucket/fresh.h5")
    read, sizes = aiohttp.StreamReader.feed_data, []

    def counted(self, data, *args):
        sizes.append(len(data))
        return read(self, data, *args)

    monkeypatch.setattr(aiohttp.StreamReader, "feed_data", counted)
    (example,) = h5_tfds.HDF5Dataset(f"{bucket}/fresh.h5", split="train[1234:1235]", fields=["x"])
    assert_same(example["x"], X[1234])
    assert 0 < sum(sizes) < os.path.getsize(files / "big.h5") / 20


def test_a_replaced_object_is_an_error(store, bucket):
    store.cp("bucket/in/part_1.h5", "bucket/changing.h5")
    source = tfds.builder(
        "hdf5_generic", files=f"{bucket}/changing.h5", streaming=True
    ).as_data_source("train")
    store.cp("bucket/in/part_2.h5", "bucket/changing.h5")
    assert "the file changed" in refusal(source.__getitem__, 0)


def test_preparing_from_and_to_a_store(store, bucket, tmp_path, capsys):
    def prepared(
        version, runner=None, mode=tfds.GenerateMode.REUSE_DATASET_IF_EXISTS, shards=3, **options
    ):
        options |= {"files": f"{bucket}/in/big.h5", "dataset_name": "big", "version": version}
        builder = tfds.builder("hdf5_generic", data_dir=f"{bucket}/out", **options)
        config = tfds.download.DownloadConfig(
            num_shards=shards, beam_runner=runner, download_mode=mode
        )
        builder.download_and_prepare(download_config=config)
        return builder.as_dataset("train", batch_size=-1)

    with ThreadPoolExecutor(2) as pool:
        for batch in pool.map(prepared, ["1.0.0", "1.0.0"]):
            assert_same(batch["x"], X)
    assert_same(prepared("1.0.0", mode=tfds.GenerateMode.FORCE_REDOWNLOAD, shards=2)["x"], X)
    assert len(store.glob("bucket/out/big/1.0.0/*.tfrecord-*")) == 2
    shuffled = prepared("1.1.0", FnApiRunner(), preshuffle=True)
    assert_same(shuffled["x"], X[shuffled["y"][:, 0].numpy()])
    assert "never changes" in refusal(prepared, "1.0.0", fields=["x"])
    for action in (["verify", "--sources"], ["prune"], ["list", "--json"]):
        capsys.readouterr()
        assert main(["catalog", *action, "--data-dir", f"{bucket}/out"]) == 0
    assert [entry["version"] for entry in json.loads(capsys.readouterr().out)["datasets"]] == [
        "1.0.0",
        "1.1.0",
    ]
    store.get("bucket/out/big", str(tmp_path / "big"), recursive=True)
    assert_same(
        column(plain(tfds.load("big:1.0.0", split="train[:5]", data_dir=tmp_path)), "x"), X[:5]
    )
    assert not any(b"dummy-" in data for data in tree_of(tmp_path).values())


def test_brackets_in_a_folder_name_are_no_pattern(store, bucket):
    def built(folder, shards):
        config = {"num_shards": shards, "download_mode": tfds.GenerateMode.FORCE_REDOWNLOAD}
        files = f"{bucket}/{folder}/*.h5"
        return ys(build(f"{bucket}/{folder}/out", config, files=files, dataset_name="d"))

    for folder, numbers in [("run1", (1, 2)), ("run[1]", (3, 4))]:
        for number in numbers:
            store.cp_file(f"bucket/in/part_{number}.h5", f"bucket/{folder}/{number}.h5")
    assert built("run1", 2) == [1, 2]
    neighbours = store.find("bucket/run1")
    assert built("run[1]", 2) == built("run[1]", 1) == [3, 4]
    assert store.find("bucket/run1") == neighbours
    left = [path for path in store.find("bucket/run[1]") if "tfrecord" in path or "/." in path]
    assert all(path.endswith("-00000-of-00001") for path in left) and left


@pytest.mark.parametrize("bucket", ["s3://bucket"], indirect=True)
def test_folders_made_in_a_web_console(store, bucket, capsys):
    for folder in ("made/", "made/in/", "made/out/", "made/out/d/", "made/out/d/1.0.0/"):
        store.call_s3("put_object", Bucket="bucket", Key=folder)
    store.cp_file("bucket/in/part_7.h5", "bucket/made/in/7.h5")
    for files in ("in", "in/*"):
        options = {"files": f"{bucket}/made/{files}", "dataset_name": "d"}
        assert ys(build(f"{bucket}/made/out", **options)) == [7]
    assert main(["catalog", "list", "--data-dir", f"{bucket}/made/out"]) == 0
    assert "Skipped" not in "".join(capsys.readouterr())


def test_a_missing_bucket_is_named(store, bucket, files):
    message = refusal(build, f"{bucket}_2/out", files=files / "part_1.h5")
    assert message.startswith(f"{bucket}_2/out") and "Does the bucket exist?" in message


def test_https_needs_a_trusted_certificate(files, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    script = "import h5_tfds, sys; print(h5_tfds.read_hdf5(sys.argv[1], 'y').numpy())"
    with web_server(files, context) as web:
        url = f"{web}/part_7.h5?token=s3cr3t%2B"
        assert python(script, url, env=os.environ | {"SSL_CERT_FILE": trusted}).stdout == "[7]\n"
        message = refusal(h5_tfds.read_hdf5, url, "y")
    assert "certificate verify failed" in message and "s3cr3t" not in message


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
