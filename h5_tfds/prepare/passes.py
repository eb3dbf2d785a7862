"""Running passes of tasks, from wherever an earlier attempt ended. Receipts are the only proof."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Iterable

import tqdm

from h5_tfds import locations
from h5_tfds.errors import Error, MissingFile, StorageError, listed
from h5_tfds.prepare.runners import Runner
from h5_tfds.prepare.staging import FAILURE, Staging
from h5_tfds.prepare.tasks import Receipt, Task
from h5_tfds.records import manifest
from h5_tfds.workers import Workers


@dataclasses.dataclass(frozen=True)
class Driver:
    data_dir: str
    staging: Staging
    runner: Runner
    alone: bool  # No other build shares the staged files, so piles may go once they are read.

    def complete(self, passes: dict[str, list[Task]]) -> dict[str, Receipt]:
        """The receipts by task name. Each pass, under its title, reads the piles of the last."""
        receipts: dict[str, Receipt] = {}
        needed: set[str] = set()  # Piles. The files of the others may be gone.
        for every in reversed(passes.values()):
            receipts |= self._receipts(every, needed)
            needed.update(*(task.input.piles for task in every if task.name not in receipts))
        piles: dict[str, list[str]] = {}
        for title, every in passes.items():
            if left := [task for task in every if task.name not in receipts]:
                self._run(title, sum(len(task.input) for task in every), left, piles)
                receipts |= self._receipts(left, needed)
            if absent := [task.name for task in left if task.name not in receipts]:
                raise StorageError(
                    f"The build ended without {listed(absent)}. Do all workers see "
                    f"{locations.public(self.data_dir)}? Run it again to finish it."
                )
            piles |= _piles(receipts[task.name] for task in every)
        return receipts

    def _run(self, title: str, total: int, left: list[Task], piles: dict[str, list[str]]) -> None:
        staging = self.staging
        with contextlib.suppress(MissingFile), locations.reaching(staging.home):
            staging.store.rm_file(staging.url(FAILURE))
        readers: dict[str, set[str]] = {pile: set() for pile in piles}
        for task in left:
            for pile in task.input.piles:
                readers[pile].add(task.name)
        for pile in filter(readers.get, piles):
            staging.list_pile(pile, piles[pile])

        def clear(some: Iterable[str]) -> None:
            for pile in some:
                if self.alone and not readers[pile]:
                    staging.remove_spilled(piles.pop(pile, ()))

        def finished(task: Task) -> None:
            for pile in task.input.piles:
                readers[pile].discard(task.name)
            clear(task.input.piles)

        clear(readers)
        done = total - sum(len(task.input) for task in left)
        with tqdm.tqdm(desc=title, total=total, initial=done, unit=" examples") as bar:
            self.runner(left, staging, bar.update, finished)

    def _receipts(self, wanted: list[Task], piles: Collection[str]) -> dict[str, Receipt]:
        """Those whose shards, and files in `piles`, are all there.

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
                    promised |= files if pile in piles else {}
                if receipt and promised.items() <= present.items():
                    found[name] = receipt
            if name not in found:
                with locations.reaching(staging.home):
                    staging.store.rm_file(staging.url(f"receipts/{name}"))

        with Workers(16 if locations.is_remote(staging.home) else 1) as workers:
            workers.each(load, list(names))
        return found


def _piles(receipts: Iterable[Receipt]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = collections.defaultdict(list)
    for receipt in receipts:
        for pile, files in receipt.get("piles", {}).items():
            found[pile] += files
    return found
