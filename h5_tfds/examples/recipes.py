"""The ways from a builder's options to an outline, by the name that manifests record."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from h5_tfds.errors import Error
from h5_tfds.examples.options import Options
from h5_tfds.examples.outline import Outline, outline
from h5_tfds.examples.rlds import rlds_outline


@dataclasses.dataclass(frozen=True)
class Recipe:
    name: str
    outline: Callable[..., Outline]
    own_options: tuple[str, ...] = ()  # Strings, beyond the common ones.

    def parse(self, given: Mapping[str, Any]) -> tuple[Options, dict[str, str]]:
        own = {name: given[name] for name in self.own_options if given.get(name) is not None}
        for name, value in own.items():
            if not isinstance(value, str):
                raise Error(f"{name} must be a string, not {value!r}.")
        return Options.parse(given, self.own_options), own


GENERIC = Recipe("hdf5_generic", outline)
RLDS = Recipe("hdf5_rlds", rlds_outline, ("instruction", "image_format"))
BY_NAME = {recipe.name: recipe for recipe in (GENERIC, RLDS)}
