"""Makes the workloads, checks the values, and prints ratios against the baselines."""

import argparse
import json
import logging
import os
import tempfile
from pathlib import Path

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TQDM_DISABLE="1")


def main():
    import tensorflow_datasets as tfds

    from benchmarks import access, preparing, report, resources, streaming
    from benchmarks.harness import Bench

    runs = [
        streaming.stream,
        streaming.variations,
        streaming.scanning,
        streaming.peers,
        streaming.remote,
    ]
    runs += [preparing.prepare, preparing.read_prepared, preparing.read_prepared_variations]
    runs += [preparing.beam, preparing.preshuffle, preparing.rlds]
    runs += [
        access.random_batches,
        access.direct,
        access.command_line,
        resources.memory,
        resources.serial,
    ]
    sections = {run.__name__: run for run in runs}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "h5_tfds_benchmark")
    )
    parser.add_argument("--share", type=float, default=1, help="of each workload's examples")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="draws three more shapes and chunkings")
    parser.add_argument("--tensorflow-io", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--hugging-face", metavar="PYTHON", help="of one with datasets and h5py")
    parser.add_argument(
        "--docs", action="store_true", help="write docs/performance.md and its chart"
    )
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()}")

    logging.disable(logging.WARNING)
    tfds.disable_progress_bar()
    args.folder.mkdir(parents=True, exist_ok=True)
    peers = {
        name: path for name in ("tensorflow_io", "hugging_face") if (path := getattr(args, name))
    }
    for name in args.sections or sections:
        bench = Bench(args.folder, args.share, args.repeats, args.seed, args.only, peers, name)
        print(f"\n{sections[name].__doc__}")
        sections[name](bench)
        bench.scratch()
        if not args.only:
            (args.folder / f"{name}.json").write_text(json.dumps(bench.results))
    if args.docs:
        kept = [path for name in sections if (path := args.folder / f"{name}.json").exists()]
        results = [row for path in kept for row in json.loads(path.read_text())]
        report.write(results, {name: run.__doc__ for name, run in sections.items()})


if __name__ == "__main__":
    main()
