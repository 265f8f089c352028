"""Observes training for the bugs that raise nothing. It adds no collective, and no step waits for a GPU."""
