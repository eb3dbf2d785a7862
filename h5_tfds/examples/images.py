"""Image files inside datasets, and pixels on their way into shards."""

import io
from typing import Any, NamedTuple

import numpy as np

from h5_tfds.errors import Error
from h5_tfds.examples.schema import objects
from h5_tfds.hdf5.types import BYTES, Element, each_cell


class Header(NamedTuple):
    format: str
    channels: int
    depth: str


def header(data: bytes) -> Header | None:
    """What an image file holds. None if the bytes are no PNG or JPEG."""
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
            bands = len(image.getbands())
            if image.format != "PNG":
                return Header("jpeg", min(bands, 3), "uint8")
            channels = 4 if image.has_transparency_data else 3 if image.mode == "P" else bands
            return Header("png", channels, "uint16" if data[24] == 16 else "uint8")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None


def as_files(element: Element, values: np.ndarray) -> np.ndarray:
    """One bytes object for each image, without the zeros that pad it to a common length."""
    if element.cell is not None:
        values = each_cell(np.ndarray.tobytes, values)
    elif element.dtype != BYTES:
        rows = values.reshape(-1, values.shape[-1])
        values = objects(map(np.ndarray.tobytes, rows)).reshape(values.shape[:-1])
    return each_cell(lambda data: data.rstrip(b"\0"), values)  # Neither format ends in a zero.


def checked_files(where: str, element: Element, most: Header, values: np.ndarray) -> np.ndarray:
    files = as_files(element, values)
    for data in files.flat:
        found = header(data)
        if not found:
            raise Error(f"{where} holds {data[:12]!r}..., which is no PNG or JPEG file.")
        if found.channels > most.channels or found.depth != most.depth:
            raise Error(
                f"{where} holds a {found.depth} image of {found.channels} channels, among "
                f"{most.depth} ones of {most.channels}. For more channels, give the field "
                f"`'channels': {found.channels}`."
            )
    return files


def encode(pixels: np.ndarray, format: str | None) -> bytes:
    import imagecodecs

    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if format == "jpeg":
        return bytes(imagecodecs.jpeg8_encode(pixels, level=95))
    # On camera frames, matching runs only is several times faster than a search, and as small.
    png: Any = imagecodecs.PNG
    return bytes(
        imagecodecs.png_encode(pixels, level=1, strategy=png.STRATEGY.RLE, filter=png.FILTER.SUB)
    )
