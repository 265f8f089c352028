"""Lengths of time, as people say them."""

from __future__ import annotations

_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"))


def describe_duration(seconds: float) -> str:
    return next((f"{seconds / size:.0f} {unit}" for size, unit in _UNITS if seconds >= 2 * size), f"{seconds:.0f} s")


def duration(seconds: float) -> str:
    """A measured time, to about three digits."""
    if seconds < 0.9995:  # any more would be rounded to 1e+03 ms
        return f"{round(seconds * 1000, 3):.3g} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s" if round(seconds, 2) == round(seconds, 1) else f"{seconds:.2f} s"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:.0f} min"
