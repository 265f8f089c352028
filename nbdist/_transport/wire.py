"""Messages as lines of text, which survive ssh, srun and the banners that login scripts print."""

from __future__ import annotations

import base64
import pickle

MARK = b"@nbdist "


def pack(message: object) -> str:
    return base64.b64encode(pickle.dumps(message, protocol=5)).decode("ascii")


def unpack(text: str | bytes) -> object:
    return pickle.loads(base64.b64decode(text))


def to_line(message: object) -> bytes:
    return MARK + pack(message).encode("ascii") + b"\n"


def from_line(line: bytes) -> object | None:
    """Return the line's message, or None for foreign text and for a line that its writer did not live to finish."""
    _, mark, body = line.partition(MARK)
    return unpack(body) if mark and body.endswith(b"\n") else None
