"""Checks a student's answer to an exercise, on the ranks. See docs/workshops.md."""

from nbdist.exercises._trials import check_exercise, record_operations

__all__ = ["check_exercise", "record_operations"]
