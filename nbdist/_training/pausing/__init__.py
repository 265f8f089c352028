"""Pauses a cell between two steps, and runs other cells inside it."""
