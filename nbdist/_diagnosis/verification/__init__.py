"""Judges what `%dist_verify` has measured: whether the step is right, and if not, where that begins and why."""
