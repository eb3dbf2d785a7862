"""A data_dir as a catalog: listings, comparisons, checks and pages. No TensorFlow here."""
