"""Blocks into shard files, on local threads or on Beam."""
