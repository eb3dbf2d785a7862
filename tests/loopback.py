"""Servers for tests and benchmarks. All of them listen on 127.0.0.1 only."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from unittest import mock

_ISOLATED = """
import fcntl, json, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # Brings loopback up.
commands = ([sys.executable, "-c", *own] for own in json.loads(sys.argv[1]))
started = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
print(json.dumps([process.communicate()[0] for process in started]))
"""


def on_a_network_of_their_own(scripts):
    """Runs scripts side by side, where 127.0.0.1 is the only address, and gives their output.

    TensorFlow's servers listen on every interface, whatever address they are given.
    """
    import pytest

    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    unshare += ["--mount-proc"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("this system makes no network namespaces")
    command = [*unshare, sys.executable, "-c", _ISOLATED, json.dumps(scripts, default=str)]
    return json.loads(subprocess.check_output(command, timeout=300))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_listening(port):
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))


@contextlib.contextmanager
def running(*command, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, command)], **quiet | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def s3_server():
    """moto's server with a bucket named `bucket`, and an environment that leads clients to it."""
    import s3fs

    port = free_port()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with (
        running("-m", "moto.server", "-H", "127.0.0.1", "-p", port),
        mock.patch.dict(os.environ, settings),
    ):
        wait_for(lambda: is_listening(port))
        s3fs.S3FileSystem.clear_instance_cache()
        store = s3fs.S3FileSystem(use_listings_cache=False)
        store.mkdir("bucket")
        yield store


_GCS = """
import socketserver, sys
from gcp_storage_emulator.server import create_server
socketserver.TCPServer.request_queue_size = 128  # Else concurrent reads wait to connect again.
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").run()
"""


@contextlib.contextmanager
def gcs_server():
    """The same with an emulator of Google Cloud Storage.

    It asks for no key, has no gRPC, ignores preconditions, and drops an object's last byte if that
    is a carriage return.
    """
    import fsspec
    from etils.epath import gpath

    port, anonymous = free_port(), {"token": "anon"}
    settings = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GS": json.dumps(anonymous),
        "GCSFS_NO_TELEMETRY": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    backend = gpath._GPath._backend.fget

    def on_disk(path):
        assert not path._uri_scheme, "TFDS's own client knows no endpoint but Google's"
        return backend(path)

    with (
        running("-c", _GCS, port),
        mock.patch.dict(os.environ, settings),
        mock.patch.dict(fsspec.config.conf, gs=anonymous),
        mock.patch.object(gpath._GPath, "_backend", property(on_disk)),
    ):
        wait_for(lambda: is_listening(port))
        yield fsspec.filesystem("gs", use_listings_cache=False)


@contextlib.contextmanager
def dask_cluster(**options):
    """A `dask scheduler` and two `dask worker` processes: the address, and the workers."""
    import distributed

    port, local = (
        free_port(),
        ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    address = f"tcp://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(running("-m", "dask", "scheduler", "--port", port, *local))
        worker = ("-m", "dask", "worker", address, "--nthreads", 1, "--no-nanny", *local)
        workers = [stack.enter_context(running(*worker, **options)) for _ in range(2)]
        with distributed.Client(address, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, workers


@contextlib.contextmanager
def fn_api_on_loopback():
    """FnApiRunner's servers would listen on every interface."""
    import grpc._server

    listen = grpc._server._Server.add_insecure_port

    def on_loopback(server, address):
        return listen(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    with mock.patch.object(grpc._server._Server, "add_insecure_port", on_loopback):
        yield
