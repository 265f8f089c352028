"""A rank: an ipyparallel engine that runs cells."""
