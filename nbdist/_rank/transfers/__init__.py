"""A rank's side of %dist_push and %dist_pull."""
