"""Running tasks: on local threads, or as a Beam pipeline."""

import contextlib
import dataclasses
import json
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from h5_tfds import limits, locations
from h5_tfds.errors import Error, StorageError
from h5_tfds.hdf5.reading import Session, default_cache
from h5_tfds.prepare.staging import FAILURE, Staging
from h5_tfds.prepare.tasks import Run, Task
from h5_tfds.records import manifest

Progress = Callable[[int], Any]
Finished = Callable[[Task], None]  # Told of a task that has left its receipt.
Runner = Callable[[Sequence[Task], Staging, Progress, Finished], None]


def on_threads(
    tasks: Sequence[Task], staging: Staging, progress: Progress, finished: Finished
) -> None:
    with Session(any(task.remote for task in tasks), default_cache()) as session:
        fitting = max(1, limits.memory() // max(task.footprint for task in tasks))
        count = min(len(tasks), limits.threads(), fitting)

        def job(task: Task) -> None:
            task(Run(staging, session, count, progress))
            finished(task)

        session.each(job, tasks, count)


@dataclasses.dataclass(frozen=True)
class OnBeam:
    """One linear pipeline for all tasks: some runners silently skip all but one branch."""

    runner: Any
    options: Any

    def __call__(
        self, tasks: Sequence[Task], staging: Staging, progress: Progress, finished: Finished
    ) -> None:
        import apache_beam as beam

        ended, waiting = threading.Event(), {task.name: task for task in tasks}

        def note(names: Iterable[str]) -> None:
            for task in map(waiting.pop, waiting.keys() & names):
                progress(len(task.input))
                finished(task)

        def watch() -> None:
            pause = least = 2.0 if locations.is_remote(staging.home) else 0.1
            while not ended.wait(pause):
                started = time.monotonic()
                with contextlib.suppress(Error):
                    names = staging.sizes("receipts")
                    pause = max(least, 20 * (time.monotonic() - started))
                    note(names)

        watcher = threading.Thread(target=watch, name="h5_tfds progress", daemon=True)
        watcher.start()
        try:
            pipeline = self._pipeline(len(tasks))
            packed = pipeline | "Tasks" >> beam.Create([pickle.dumps(t) for t in tasks])
            packed | "Write shards" >> beam.Map(run_packed, staging)
            result = pipeline.run()
            # DaskRunner would leave its client open, and for ever trying to reconnect.
            with getattr(result, "client", None) or contextlib.nullcontext():
                result.wait_until_finish()
        except Exception as error:
            # Each runner wraps a worker's exception in its own way, so ours travel by file.
            if failure := manifest.read_json(staging.url(FAILURE)):
                raise (StorageError if failure["storage"] else Error)(failure["message"]) from None
            raise StorageError(f"The Beam pipeline failed: {error}") from error
        finally:
            ended.set()
            watcher.join()
        note(staging.sizes("receipts"))

    def _pipeline(self, count: int) -> Any:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

        options = self.options or PipelineOptions([])
        # Beam's own default would download a binary and open ports.
        runner = self.runner or options.view_as(StandardOptions).runner or "FnApiRunner"
        if isinstance(runner, str):
            runner = beam.runners.create_runner(_RUNNERS.get(runner.lower(), runner))
        dask = sys.modules.get("apache_beam.runners.dask.dask_runner")
        if dask and isinstance(runner, dask.DaskRunner):
            own = options.view_as(dask.DaskOptions)
            if not (own.partition_size or own.npartitions):  # Else one worker gets everything.
                own.partition_size = max(1, count // 10_000)
        return beam.Pipeline(runner=runner, options=options)


_RUNNERS = {
    "fnapirunner": "apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    "daskrunner": "apache_beam.runners.dask.dask_runner.DaskRunner",
}


def run_packed(packed: bytes, staging: Staging) -> None:
    task = pickle.loads(packed)

    def is_done() -> bool:
        return manifest.read_json(staging.url(f"receipts/{task.name}")) is not None

    try:
        if not is_done():  # A runner may lose a result, and run again what has been done.
            with Session(task.remote, default_cache()) as session:
                task(Run(staging, session, tasks=1))
    except Error as error:
        if is_done():  # A duplicate ended first, and the piles that it read have been removed.
            return
        failure = {"message": str(error), "storage": isinstance(error, StorageError)}
        staging.put(FAILURE, json.dumps(failure).encode())
        raise
