"""Writes the sample files beside this script, or into the folder given: python make.py [FOLDER]."""

import json
import sys
from pathlib import Path

import h5py
import numpy as np

CLASSES = ["circle", "square", "cross"]


def draw(random, kind, size=32):
    y, x = np.mgrid[:size, :size] - random.uniform(0.35, 0.65, (2, 1, 1)) * size
    radius = random.uniform(0.18, 0.3) * size
    inside = [
        np.hypot(x, y) < radius,
        np.maximum(abs(x), abs(y)) < radius * 0.85,
        (np.minimum(abs(x), abs(y)) < radius / 3) & (np.maximum(abs(x), abs(y)) < radius),
    ][kind]
    ink, paper = random.integers(120, 256, 3), random.integers(10, 60, 3)
    return np.where(inside[..., None], ink, paper).astype(np.uint8)


def shapes(path, random):
    """Labelled images, with the splits as groups."""
    with h5py.File(path, "w") as file:
        file.attrs["title"] = "Coloured shapes"
        for split, count in (("train", 240), ("test", 60)):
            labels = random.integers(0, len(CLASSES), count)
            images = np.stack([draw(random, label) for label in labels])
            group = file.create_group(split)
            group.create_dataset("image", data=images, chunks=(20, 32, 32, 3), compression="gzip")
            kinds = h5py.enum_dtype({name: i for i, name in enumerate(CLASSES)}, "u1")
            group.create_dataset("label", data=labels, dtype=kinds)
            group["area"] = (images.min(axis=-1) >= 120).mean(axis=(1, 2))
            group["area"].attrs.update(long_name="Share of the image that is covered", units="1")


def spectra(path, random, count=60):
    """Rows beside a wavelength grid, with a compound table."""
    wavelength = np.linspace(400, 800, 64)
    stars = np.zeros(count, [("id", "u4"), ("temperature", "f8"), ("name", "S12")])
    stars["id"] = random.integers(1 << 31, 1 << 32, count)
    stars["temperature"] = random.normal(5800, 900, count)
    stars["name"] = [f"S-{number:x}" for number in stars["id"]]
    flux = wavelength**-5 / np.expm1(1.4388e7 / wavelength / stars["temperature"][:, None])
    flux *= 1 - 0.4 * np.exp(-(((wavelength - 656) / 7) ** 2))
    with h5py.File(path, "w") as file:
        file["wavelength"], file["star"] = wavelength, stars
        file["flux"] = (flux / flux.max(axis=1, keepdims=True)).astype(np.float32)
        file["wavelength"].attrs["units"] = "nm"
        file["flux"].attrs.update(long_name="Spectral flux", units="relative")


def robot(path, random):
    """Demonstrations of reaching for a target, laid out as LIBERO's are."""
    y, x = np.mgrid[:32, :32] / 32
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["problem_info"] = json.dumps({"language_instruction": "reach the red disc"})
        for number in range(12):
            steps, (start, goal) = int(random.integers(12, 20)), random.uniform(0.15, 0.85, (2, 3))
            share = np.clip((np.arange(steps) - 2) / (steps - 3), 0, 1)[:, None]
            position = start + (goal - start) * (3 * share**2 - 2 * share**3)
            frames = np.full((steps, 32, 32, 3), 225, np.uint8)
            frames[:, np.hypot(x - goal[0], y - goal[1]) < 0.12] = (215, 50, 45)
            for frame, (u, v, _) in zip(frames, position):
                frame[np.maximum(abs(x - u), abs(y - v)) < 0.07] = (40, 70, 130)
            demo = data.create_group(f"demo_{number}")
            demo.attrs["num_samples"] = steps
            moves = np.diff(position, axis=0, append=position[-1:])
            demo["actions"] = np.hstack([moves, np.zeros((steps, 3)), np.where(share < 1, -1, 1)])
            demo["rewards"] = demo["dones"] = (np.arange(steps) == steps - 1).astype(np.uint8)
            demo.create_dataset(
                "obs/agentview_rgb", data=frames, chunks=frames.shape, compression=9
            )
            demo["obs/ee_states"] = np.hstack([position, np.zeros((steps, 3))])
            demo["obs/gripper_states"] = 0.04 * (share < 1) * [1, -1]
        file["mask/train"] = [f"demo_{number}".encode() for number in range(10)]
        file["mask/valid"] = [b"demo_10", b"demo_11"]


def main(folder):
    for seed, make in enumerate((shapes, spectra, robot)):
        make(Path(folder, f"{make.__name__}.h5"), np.random.default_rng(seed))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent)
