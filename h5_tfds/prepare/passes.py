"""Running passes of tasks, from wherever an earlier attempt ended. Receipts are the only proof."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable

import tqdm

from h5_tfds import locations
from h5_tfds.errors import Error, MissingFile, StorageError, listed
from h5_tfds.prepare.runners import Runner
from h5_tfds.prepare.staging import FAILURE, Staging
from h5_tfds.prepare.tasks import Receipt, Task
from h5_tfds.records import manifest
from h5_tfds.workers import Workers


class _Piles:
    """Which tasks have yet to read each pile, and which files it has."""

    def __init__(self, staging: Staging, removable: bool):
        self._staging, self._removable = staging, removable
        self._readers: dict[str, set[str]] = collections.defaultdict(set)
        self._files: dict[str, list[str]] = {}

    def expect(self, task: Task) -> None:
        for pile in task.input.piles:
            self._readers[pile].add(task.name)

    def is_needed(self, pile: str) -> bool:
        return bool(self._readers.get(pile))

    def add(self, receipts: Iterable[Receipt]) -> None:
        """Those of a whole pass."""
        found: dict[str, list[str]] = collections.defaultdict(list)
        for receipt in receipts:
            for pile, files in receipt.get("piles", {}).items():
                found[pile] += files
        self._files |= found
        for pile in filter(self.is_needed, found):
            self._staging.list_pile(pile, found[pile])
        self._clear(found)

    def release(self, task: Task) -> None:
        """Any thread may call this."""
        for pile in task.input.piles:
            self._readers[pile].discard(task.name)
        self._clear(task.input.piles)

    def _clear(self, piles: Iterable[str]) -> None:
        for pile in piles:
            if self._removable and not self.is_needed(pile):
                self._staging.remove_spilled(self._files.pop(pile, ()))


@dataclasses.dataclass(frozen=True)
class Driver:
    data_dir: str
    staging: Staging
    runner: Runner
    alone: bool  # No other build shares the staged files, so piles may go once they are read.

    def complete(self, passes: dict[str, list[Task]]) -> dict[str, Receipt]:
        """The receipts by task name. Each pass, under its title, reads piles of earlier ones."""
        receipts: dict[str, Receipt] = {}
        piles = _Piles(self.staging, self.alone)
        for every in reversed(
            passes.values()
        ):  # What is left to do says which piles must be there.
            receipts |= self._receipts(every, piles)
            for task in every:
                if task.name not in receipts:
                    piles.expect(task)
        for title, every in passes.items():
            if left := [task for task in every if task.name not in receipts]:
                self._run(title, every, left, piles)
                receipts |= self._receipts(left, piles)
            if absent := [task.name for task in left if task.name not in receipts]:
                raise StorageError(
                    f"The build ended without {listed(absent)}. Do all workers see "
                    f"{locations.public(self.data_dir)}? Run it again to finish it."
                )
            piles.add(receipts[task.name] for task in every)
        return receipts

    def _run(self, title: str, every: list[Task], left: list[Task], piles: _Piles) -> None:
        with contextlib.suppress(MissingFile), locations.reaching(self.staging.home):
            self.staging.store.rm_file(self.staging.url(FAILURE))
        total, undone = (sum(len(task.input) for task in some) for some in (every, left))
        with tqdm.tqdm(desc=title, total=total, initial=total - undone, unit=" examples") as bar:
            self.runner(left, self.staging, bar.update, piles.release)

    def _receipts(self, wanted: list[Task], piles: _Piles) -> dict[str, Receipt]:
        """Those whose shards, and files in needed piles, are all there.

        Others are removed, so that their tasks run again.
        """
        staging = self.staging
        names = staging.sizes("receipts").keys() & {task.name for task in wanted} if wanted else ()
        if not names:
            return {}
        present, found = staging.written(), {}

        def load(name: str) -> None:
            with contextlib.suppress(Error):
                receipt = manifest.read_json(staging.url(f"receipts/{name}")) or {}
                promised = {n: c["size"] for n, c in receipt.get("files", {}).items()}
                for pile, files in receipt.get("piles", {}).items():
                    promised |= files if piles.is_needed(pile) else {}
                if receipt and promised.items() <= present.items():
                    found[name] = receipt
            if name not in found:
                with locations.reaching(staging.home):
                    staging.store.rm_file(staging.url(f"receipts/{name}"))

        with Workers(16 if locations.is_remote(staging.home) else 1) as workers:
            workers.each(load, list(names))
        return found
