"""Sources on a web server, on loopback."""

import contextlib
import http.server
import logging
import os
import re
import ssl
import threading
import types
from unittest import mock

import numpy as np
import pytest
import tensorflow_datasets as tfds
import trustme
from support import build, plain, python, refusal, tree_of, write, ys

import h5_tfds
from h5_tfds.cli.main import main
from h5_tfds.hdf5 import web

DATE = "Tue, 01 Dec 2026 10:00:0{} GMT".format


@contextlib.contextmanager
def serving(tls=None):
    """`files` are by path and query, as sent. `meddle` may answer a request in its own way."""
    site = types.SimpleNamespace(files={}, headers={"ETag": '"a"'}, meddle=lambda request: False)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.start, self.last = map(int, re.findall(r"\d+", self.headers["Range"]))
            if site.meddle(self):
                return
            if self.path not in site.files:
                return self.reply(403)
            if "gzip" in self.headers["Accept-Encoding"]:  # As servers that compress do.
                return self.reply(200)
            self.part(site.headers)

        def part(self, headers, cut=0):
            data = site.files[self.path]
            span = {"Content-Range": f"bytes {self.start}-{self.last}/{len(data)}"}
            return self.reply(206, headers | span, data[self.start : self.last + 1], cut)

        def reply(self, status, headers=None, body=b"", cut=0):
            self.send_response(status)
            for header in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body[cut:])
            return True

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        site.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0, 0))
    with serving() as site:
        yield site


@pytest.fixture
def holding(tmp_path):
    """The bytes of a file with these values."""

    def call(y):
        write(path := tmp_path / "served.h5", {"y": y})
        return path.read_bytes()

    return call


def values(url):
    return h5_tfds.read_hdf5(url, "y").numpy().tolist()


def test_https_needs_a_trusted_certificate(tmp_path, holding):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    script = "import h5_tfds, sys; print(h5_tfds.read_hdf5(sys.argv[1], 'y').numpy())"
    with serving(context) as site:
        site.files["/a.h5"], url = holding([7]), f"{site.url}/a.h5"
        assert python(script, url, env=os.environ | {"SSL_CERT_FILE": trusted}).stdout == "[7]\n"
        assert "certificate verify failed" in refusal(values, url)


@pytest.mark.parametrize(
    "typed, sent",
    [
        ("/a.h5?token=s3cr3t%2B", None),
        ("/bob's a.h5?sig=s3cr3t%2F", "/bob's%20a.h5?sig=s3cr3t%2F"),
        ("/a.h5;jsessionid=s3cr3t", None),
        ("/a.h5?user=me@example.org&key=s3cr3t", None),
        ("/a.h5?x=1#s3cr3t", "/a.h5?x=1"),
    ],
)
def test_no_credential_is_stored_or_shown(site, holding, data_dir, caplog, capsys, typed, sent):
    caplog.set_level(logging.INFO)
    site.files[sent or typed] = holding([7])
    url = (site.url + typed).replace("://", "://user:s3cr3t@")
    loaded = tfds.load(
        "hdf5_generic", split="train", data_dir=data_dir, builder_kwargs={"files": url}
    )
    assert plain(loaded) == [{"y": 7}]
    assert main(["inspect", url]) == 0
    assert main(["build", url, "--runner=FnApiRunner", "--name=a", url]) == 1
    site.files.clear()
    message = refusal(tfds.load, "hdf5_generic", builder_kwargs={"files": url})
    assert "403" in message and "a.h5" in message
    for slip in ({"splits": {"train": url}}, {"files": {url}}, {"files": url, "root": [[url]]}):
        message += refusal(build, data_dir, **slip)
    texts = [message, caplog.text, *capsys.readouterr(), *map(str, tree_of(data_dir).items())]
    assert not any("s3cr3t" in text for text in texts)


def test_an_at_sign_in_a_path_marks_no_password(site):
    assert refusal(values, url := f"{site.url}/a@b/c:d@e.h5").startswith(f"{url}: ")


def test_a_redirect_is_followed_as_it_was_signed(site, holding):
    signed = "/cdn/a.h5?name=UTF-8%27%27a.h5&key=k%2F1&Signature=s3cr3t%7E"
    site.meddle = lambda r: r.path == "/a.h5" and r.reply(302, {"Location": signed})
    assert "s3cr3t" not in refusal(values, f"{site.url}/a.h5")
    site.files[signed] = holding([7])
    assert values(f"{site.url}/a.h5") == [7]
    site.meddle = lambda r: r.path == "/a.h5" and r.reply(302, {"Location": "/b c.h5?d=e; f"})
    site.files["/b%20c.h5?d=e;%20f"] = holding([8, 9])
    site.headers = {"ETag": '"b"'}
    assert values(f"{site.url}/a.h5") == [8, 9]
    site.meddle = lambda r: r.reply(302, {"Location": signed})
    message = refusal(values, f"{site.url}/a.h5")
    assert "TooManyRedirects" in message and "s3cr3t" not in message


def test_the_proxy_of_the_environment_is_used(site, holding, monkeypatch):
    with serving() as proxy:
        proxy.files[url := f"{site.url}/a.h5"] = holding([7])
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert values(url) == [7]


def test_a_query_names_a_file_and_a_signature_does_not(site, holding, data_dir):
    def built(query, **options):
        site.files[f"/get?{query}"] = holding([int(query[3])])
        return build(data_dir, files=f"{site.url}/get?{query}", **options)

    first = built("id=1&Expires=1&Signature=a")
    assert (ys(first), ys(built("id=2&Expires=1&Signature=a"))) == ([1], [2])
    assert built("id=1&Expires=2&Signature=b").data_dir == first.data_dir
    assert (ys(built("st=1")), ys(built("st=2"))) == ([1], [2])
    assert main(["catalog", "prune", "--delete", "--data-dir", str(data_dir)]) == 0
    assert ys(first) == [1]
    built("id=1", dataset_name="d")
    assert "never changes" in refusal(built, "id=2", dataset_name="d")


def test_a_published_dataset_opens_though_its_file_is_now_refused(site, tmp_path, data_dir):
    write(path := tmp_path / "a.h5", {"x_train": [1], "x_test": [2]})
    site.files["/a.h5?download=1"] = path.read_bytes()
    options = {"files": f"{site.url}/a.h5?download=1", "dataset_name": "d"}
    with mock.patch("h5_tfds.examples.split_names.refuse_mixed"):
        build(data_dir, **options)
    assert plain(build(data_dir, **options).as_dataset("train")) == [{"x_train": 1, "x_test": 2}]


def test_a_server_that_gives_no_version(site, holding, data_dir):
    site.headers, url = {}, f"{site.url}/a.h5"
    for number in (1, 2):
        site.files["/a.h5"] = holding([number])
        assert ys(build(data_dir, files=url)) == [number]
    build(data_dir, files=url, dataset_name="d")
    site.files["/a.h5"], later = holding(np.zeros(99_999, int)), holding(np.ones(99_999, int))
    assert "never changes" in refusal(build, data_dir, files=url, dataset_name="d")
    h5_tfds.configure(threads=1)
    site.meddle = lambda r: r.start > 500_000 and site.files.update({"/a.h5": later})
    assert "the file changed" in refusal(build, data_dir, {"num_shards": 4}, files=url)


MISHAPS = {
    "busy": lambda request: request.reply(503),
    "slow down": lambda request: request.reply(429, {"Retry-After": "0"}),
    "no range": lambda request: request.reply(200),
    "other range": lambda request: request.reply(
        206, {"Content-Range": "bytes 1-1/9"}, bytes(request.last + 1 - request.start)
    ),
    "hung up": lambda request: True,
    "cut": lambda request: request.part({}, cut=1),
    "mirror": lambda request: request.part({"ETag": 'W/"a"', "Last-Modified": DATE(1)}),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_build_outlasts_what_goes_wrong_once(site, holding, data_dir, mishap):
    h5_tfds.configure(threads=1)
    site.files["/a.h5"], requests = holding(np.arange(20_000)), []
    site.headers["Last-Modified"] = DATE(0)
    site.meddle = lambda r: requests.append(r) or (len(requests) % 3 == 2 and MISHAPS[mishap](r))
    built = build(data_dir, {"num_shards": 4}, files=f"{site.url}/a.h5")
    assert built.as_dataset("train", batch_size=-1)["y"].numpy().tolist() == list(range(20_000))


@pytest.mark.parametrize("status, cause", [(404, "is not now"), (200, "ranges"), (503, "503")])
def test_a_server_that_fails_for_a_while_costs_no_shards(site, holding, data_dir, status, cause):
    h5_tfds.configure(threads=1)
    site.files["/a.h5"], starts = holding(np.arange(100_000)), []
    arguments = {"data_dir": data_dir, "config": {"num_shards": 4}, "files": f"{site.url}/a.h5"}
    site.meddle = lambda r: len(list(data_dir.glob("**/receipts/*"))) > 1 and r.reply(status)
    assert cause in refusal(build, **arguments)
    site.meddle = lambda r: starts.append(r.start)
    assert len(build(**arguments).as_dataset("train")) == 100_000
    assert min(filter(None, starts)) > 400_000
