"""Finds, walks and fingerprints the values of the user."""
