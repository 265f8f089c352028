"""Starts supervisors, places ranks on them, and connects to the engines."""
