"""A dataset whose hook lets tests see, from outside, who builds what, and hold a build midway."""

import os
import time
from pathlib import Path

import h5_tfds


class Spied(h5_tfds.Hdf5Builder):
    def __init__(self, *, notes, **options):
        self.notes, self.armed = str(notes), False
        super().__init__(**options)
        self.armed = True

    def transform(self, example):
        if self.armed and not example["y"] % 100:
            Path(self.notes, f"{example['y']}.{os.getpid()}.{time.time_ns()}").touch()
            while Path(self.notes, f"hold_{example['y']}").exists():
                time.sleep(0.02)
        return example
