"""`h5-tfds build`."""

import argparse
import logging
from typing import Any

import tensorflow_datasets as tfds

from h5_tfds import locations
from h5_tfds.catalog import entries
from h5_tfds.cli import given
from h5_tfds.cli.output import say, say_json
from h5_tfds.errors import Error, size_text


def run(args: argparse.Namespace) -> None:
    recipe, options = given.options(args)
    if recipe.parse(options)[0].streaming:
        raise Error("`streaming` prepares nothing. Leave it out to build.")
    config = tfds.download.DownloadConfig(
        num_shards=args.num_shards,
        max_examples_per_split=args.max_examples_per_split,
        beam_options=_beam_options(args.beam_flags) if args.beam_flags else None,
    )
    if args.overwrite:
        config.download_mode = tfds.GenerateMode.REUSE_CACHE_IF_EXISTS
    builder = tfds.builder_cls(recipe.name)(
        data_dir=args.data_dir, file_format=args.file_format, **options
    )
    builder.download_and_prepare(download_config=config)
    details = entries.latest(
        args.data_dir, ":".join(builder.info.full_name.rsplit("/", 1))
    ).details()
    if args.json:
        return say_json(
            {key: details[key] for key in ("name", "version", "splits", "bytes", "load")}
        )
    counts = ", ".join(f"{count:,} in {split}" for split, count in details["splits"].items())
    reference = f"{details['name']}:{details['version']}"
    say(f"{reference} is ready: {counts} ({size_text(details['bytes'])}).")
    say(f"Load it with: {details['load']}")


def _beam_options(flags: list[str]) -> Any:
    logging.disable(logging.WARNING)  # Importing Beam warns of cloud clients that it lacks.
    from apache_beam.options.pipeline_options import PipelineOptions

    logging.disable(logging.NOTSET)
    if any("dask" in flag.lower() for flag in flags):
        import apache_beam.runners.dask.dask_runner  # noqa: F401  (This defines its flags.)
    parsers: list[argparse.ArgumentParser] = []
    PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    parsers[0].exit_on_error = False
    try:
        unparsed = parsers[0].parse_known_args(flags)[1]
    except argparse.ArgumentError as error:
        raise Error(f"{error}. Write Beam's flags as --flag=value.") from None
    for word in unparsed:  # Beam would only warn, and leave it out.
        if word.startswith("-"):
            raise Error(
                f"{word.partition('=')[0]} is a flag neither of `h5-tfds build` nor of Beam. "
                "Options that have no flag go in --option NAME=VALUE, or in a --spec file."
            )
        raise Error(
            f"{locations.public(word)} is out of place: name all files together, before the flags."
        )
    return PipelineOptions(flags)
