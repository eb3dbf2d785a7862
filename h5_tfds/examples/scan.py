"""Surveying many files. h5py's lock serialises threads, so a large scan uses processes."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from h5_tfds import limits, locations
from h5_tfds.errors import Error, StorageError
from h5_tfds.examples.survey import Request, Survey, survey

# How many files repay the start of one process.
_LOCAL_SHARE, _REMOTE_SHARE = 1000, 16

# Not `multiprocessing`: forking is unsafe beside TensorFlow, and spawning runs the user's script.
_CHILD = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer);"
    "from h5_tfds.examples.scan import serve; serve()"
)


def scan(requests: list[Request]) -> list[Survey]:
    remote = locations.is_remote(requests[0].url)
    count = min(
        limits.threads(remote), len(requests) // (_REMOTE_SHARE if remote else _LOCAL_SHARE)
    )
    if count < 2:
        return list(map(survey, requests))
    shares = [requests[i::count] for i in range(count)]
    with ThreadPoolExecutor(count - 1) as pool:
        others = pool.map(_in_a_process, shares[1:])
        results = [list(map(survey, shares[0])), *others]
    return [results[i % count][i // count] for i in range(len(requests))]


def _in_a_process(requests: list[Request]) -> list[Survey]:
    stores = sys.modules.get("fsspec.config")
    message = pickle.dumps(sys.path) + pickle.dumps((requests, stores.conf if stores else {}))
    done = subprocess.run([sys.executable, "-c", _CHILD], input=message, capture_output=True)
    if done.returncode:
        raise StorageError(
            f"The scan of {locations.public(requests[0].url)} and other files failed:\n"
            + done.stderr.decode(errors="replace")[-2000:]
        )
    if isinstance(result := pickle.loads(done.stdout), Error):
        raise result
    return result


def serve() -> None:
    requests, stores = pickle.load(sys.stdin.buffer)
    if stores:
        import fsspec.config

        fsspec.config.conf.update(stores)
    result: list[Survey] | Error
    try:
        result = list(map(survey, requests))
    except Error as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
