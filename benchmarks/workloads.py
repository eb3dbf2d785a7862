"""The seeded files that are timed."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

GZIP = {"compression": "gzip"}


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    count: int
    batch: int | None
    write: Callable[[Path, int], None]
    options: dict = dataclasses.field(default_factory=dict)

    def path(self, folder, share=1.0):
        """The file, or folder of files, with this share of the examples. Made on first use."""
        count = max(2, int(self.count * share))
        path = Path(folder, f"{self.name}-{count}.h5")
        if not path.exists():
            self.write(draft := path.with_suffix(".draft"), count)
            draft.rename(path)
        return path


def pictures(count, shape=(64, 64, 3), seed=0):
    """Blocks of 8x8 in random colours, plus noise from 0 to 7."""
    random, (height, width, channels) = np.random.default_rng(seed), shape
    blocks = random.integers(0, 248, (count, height // 8, width // 8, channels), np.uint8)
    return blocks.repeat(8, 1).repeat(8, 2) + random.integers(0, 8, (count, *shape), np.uint8)


def repeated(file, name, make, count, least=1024, **storage):
    """A long dataset whose first chunks repeat, since compressing them all takes minutes."""
    sample = make(1)
    dataset = file.create_dataset(name, (count, *sample.shape[1:]), sample.dtype, **storage)
    height = dataset.chunks[0] if dataset.chunks else 1
    period = min(count, -(-least // height) * height)
    dataset[:period] = values = make(period)
    if not dataset.chunks:
        for start in range(period, count, period):
            dataset[start : start + period] = values[: count - start]
        return
    file.flush()
    corners = []
    dataset.id.chunk_iter(lambda chunk: corners.append(chunk.chunk_offset))
    chunks = {corner: dataset.id.read_direct_chunk(corner) for corner in corners}
    for start in range(period, count, period):
        for (row, *rest), (mask, data) in chunks.items():
            if start + row < count:
                dataset.id.write_direct_chunk((start + row, *rest), data, mask)


def images(shape=(64, 64, 3), **storage):
    def write(path, count):
        with h5py.File(path, "w") as file:
            repeated(file, "image", lambda n: pictures(n, shape), count, **storage)
            file["label"] = np.random.default_rng(1).integers(0, 10, count)

    return write


def numbers(number, count):
    random = np.random.default_rng(number)
    if number % 3 == 2:
        return random.integers(0, 1000, count)
    return random.normal(size=count).astype(("f4", "f8")[number % 3])


def table(heights=(65536,) * 12):
    def write(path, count):
        with h5py.File(path, "w") as file:
            for i, height in enumerate(heights):
                storage = {"chunks": (min(height, count),), "shuffle": True, **GZIP}
                repeated(file, f"c{i}", lambda n, i=i: numbers(i, n), count, 1 << 18, **storage)

    return write


def compounds(path, count):
    def rows(n):
        return np.rec.fromarrays([numbers(i, n) for i in range(6)], names="a,b,c,d,e,f").view(
            np.ndarray
        )

    with h5py.File(path, "w") as file:
        repeated(file, "rows", rows, count, 1 << 17, chunks=(min(count, 16384),), **GZIP)


def strings(path, count):
    random = np.random.default_rng(0)
    texts = [bytes(random.integers(97, 123, n, np.uint8)) for n in random.integers(10, 200, 5000)]
    with h5py.File(path, "w") as file:
        file["text"] = np.resize(np.array(texts, object), count)
        file["label"] = numbers(2, count)


def volumes(path, count):
    def rows(n):
        return pictures(96 * n, (128, 128, 1)).reshape(n, 96, 128, 128).astype("i2") * 9

    with h5py.File(path, "w") as file:
        repeated(file, "volume", rows, count, 4, chunks=(1, 32, 64, 64), shuffle=True, **GZIP)


def files(path, count):
    path.mkdir()
    pixels = pictures(16, (32, 32, 3))
    for number in range(count):
        with h5py.File(path / f"{number:06}.h5", "w") as file:
            file["image"], file["label"] = pixels, np.arange(16) + number


def groups(path, count):
    points = np.random.default_rng(0).normal(size=(64, 8)).astype("f4")
    with h5py.File(path, "w") as file:
        for number in range(count):
            group = file.create_group(f"g{number:07}")
            group["points"], group["label"] = points[: 16 + number % 48], number


def episodes(path, count):
    """Shaped as LIBERO's, with smaller frames."""
    frames, random = pictures(150), np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
        for number in range(count):
            steps, demo = 100 + number % 50, data.create_group(f"demo_{number:05}")
            demo["actions"] = random.normal(size=(steps, 7)) * (np.arange(steps) > 5)[:, None]
            demo["rewards"] = demo["dones"] = (np.arange(steps) == steps - 1).astype("u1")
            demo["obs/agentview_rgb"] = frames[:steps]
            demo["obs/ee_states"], demo["obs/gripper_states"] = (
                random.normal(size=(steps, n)) for n in (6, 2)
            )


ROWS = (64, 64, 64, 3)
EACH = {"axis": None}
ALL = {
    workload.name: workload
    for workload in [
        Workload("raw", 300_000, 256, images()),
        Workload("gzip", 60_000, 256, images(chunks=ROWS, **GZIP)),
        Workload("row", 60_000, 256, images(chunks=(1, 64, 64, 3), **GZIP)),
        Workload("auto", 48_000, 256, images(chunks=(1500, 8, 8, 1), **GZIP)),
        Workload("table", 10_000_000, 4096, table()),
        Workload("lzf", 150_000, 256, images(chunks=ROWS, compression="lzf")),
        Workload("blosc", 150_000, 256, images(chunks=ROWS, **hdf5plugin.Blosc())),
        Workload("zstd", 150_000, 256, images(chunks=ROWS, **hdf5plugin.Zstd())),
        Workload("lz4", 150_000, 256, images(chunks=ROWS, **hdf5plugin.LZ4())),
        Workload("bitshuffle", 100_000, 256, images(chunks=ROWS, **hdf5plugin.Bitshuffle())),
        Workload("compounds", 12_000_000, 4096, compounds),
        Workload("column", 30_000_000, 4096, table((65536,))),
        Workload("strings", 3_000_000, 1024, strings),
        Workload("volumes", 400, 2, volumes),
        Workload("files", 5000, 256, files),
        Workload("groups", 100_000, 64, groups, {"root": "g*", **EACH}),
        Workload("episodes", 1000, None, episodes, {"root": "data/demo_*", **EACH}),
    ]
}
MAIN = [ALL[name] for name in ("raw", "gzip", "row", "auto", "table")]


def drawn(seed):
    """Shapes and chunkings that nothing was tuned to."""
    random = np.random.default_rng(seed)
    found = []
    for tiled in (False, True):
        shape = (*(8 * random.integers(4, 20, 2)).tolist(), int(random.choice([1, 3, 4])))
        inner = (
            [int(random.integers(size // 4 or 1, size + 1)) for size in shape] if tiled else shape
        )
        chunks = (int(random.integers(2, 100)), *inner)
        name = f"{'x'.join(map(str, shape))} in {'x'.join(map(str, chunks))}"
        found.append(
            Workload(
                name, 740_000_000 // int(np.prod(shape)), 128, images(shape, chunks=chunks, **GZIP)
            )
        )
    heights = random.integers(5000, 150_000, int(random.integers(5, 16))).tolist()
    name = f"{len(heights)} columns in chunks of {min(heights)} to {max(heights)}"
    return [*found, Workload(name, 120_000_000 // len(heights), 4096, table(heights))]
