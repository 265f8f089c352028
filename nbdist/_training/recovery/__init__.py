"""A rank's half of %dist_recover."""
