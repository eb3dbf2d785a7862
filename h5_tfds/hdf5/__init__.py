"""A file and a selection in, a NumPy array out."""
