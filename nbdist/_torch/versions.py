"""The releases of torch that nbdist is tested with. scripts/test_versions.sh runs the oldest and the newest."""

from __future__ import annotations

from packaging.version import Version

OLDEST = (2, 8)
NEWEST = (2, 14)


def release_of(version: str) -> tuple[int, ...]:
    """Return the major and the minor number of a version such as `2.14.1+cu130`."""
    return Version(version).release[:2]


def is_tested(version: str) -> bool:
    return OLDEST <= release_of(version) <= NEWEST


def describe_untested(version: str) -> str:
    tested = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
    return (
        f"nbdist is tested with torch {tested}, and this is {version}. It relies on private parts of torch, "
        "so if something looks wrong, upgrade nbdist or use a tested version. `nbdist doctor` lists what it patches."
    )
