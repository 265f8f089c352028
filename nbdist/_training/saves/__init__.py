"""A rank's half of %dist_save and %dist_restore. It never communicates, so a save cannot hang."""
