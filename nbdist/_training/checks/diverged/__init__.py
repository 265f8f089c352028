"""The checks that the ranks' copies of a model stay equal."""
