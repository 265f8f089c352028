"""Watches every distributed operation of a rank, ends its waits, and rebuilds its groups."""
