"""The checks of what the ranks train on."""
