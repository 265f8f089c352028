"""Checks a student's answer to an exercise, on the ranks. See docs/workshops.md."""

from nbdist.exercises._trials import check_exercise

__all__ = ["check_exercise"]
