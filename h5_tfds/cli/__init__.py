"""The `h5-tfds` command."""
