"""Turns what the ranks have recorded of their steps into a profile: where the time goes, and what would gain most."""
