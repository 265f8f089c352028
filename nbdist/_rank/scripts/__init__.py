"""Runs a script on a rank as `python script.py` would."""
