"""Blocks as a `tf.data.Dataset`, or as a source with random access."""
