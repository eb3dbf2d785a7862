"""A builder's options, from flags and a spec file. Flags win."""

import argparse
import re
from typing import Any

from h5_tfds.examples import recipes
from h5_tfds.examples.options import DESCRIPTIVE


def options(args: argparse.Namespace) -> tuple[recipes.Recipe, dict[str, Any]]:
    given = {}
    if args.spec:
        from h5_tfds.cli import spec

        given = spec.read(args.spec)
    if args.files:
        given["files"] = args.files if len(args.files) > 1 else args.files[0]
    if args.axis is not None:
        number = re.fullmatch(r"-?\d+", args.axis)
        given["axis"] = (
            int(args.axis) if number else None if args.axis.lower() == "none" else args.axis
        )
    flags = {
        name: getattr(args, name, None) for name in ("root", "fields", "preshuffle", *DESCRIPTIVE)
    }
    given |= {name: value for name, value in flags.items() if value is not None}
    return recipes.RLDS if args.rlds else recipes.GENERIC, given
