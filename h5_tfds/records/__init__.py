"""Blocks as `tf.train.Example` records and back, and the files of a prepared dataset."""
