"""torchrun's log files, in its layout: DIR/RUN_ID_xxx/attempt_N/RANK/stdout.log."""

from __future__ import annotations

import os
import re
import string
import tempfile
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nbdist._errors import OptionError

_BITS = {"stdout": 1, "stderr": 2}
_EVERY_RANK = -1


@dataclass(frozen=True)
class Streams:
    """The value of --redirects or --tee."""

    bits: Mapping[int, int]
    """By local rank."""

    def has(self, local_rank: int, stream: str) -> bool:
        return bool(self.bits.get(local_rank, self.bits.get(_EVERY_RANK, 0)) & _BITS[stream])

    def __bool__(self) -> bool:
        return any(self.bits.values())


@dataclass(frozen=True)
class LogSettings:
    root: str | None
    run_id: str
    role: str
    redirects: Streams
    tee: Streams
    shown: frozenset[int] | None
    """The local ranks that the console shows, or None for all."""
    filters: Mapping[str, list[bytes]]
    """For each stream, the words whose lines are copied to its filtered log."""

    @property
    def is_plain(self) -> bool:
        return not (self.redirects or self.tee or self.shown)

    def label(self, rank: int, local_rank: int) -> bytes:
        template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${rank}]:"
        return os.fsencode(
            string.Template(template).safe_substitute(role_name=self.role, rank=rank, local_rank=local_rank)
        )

    def make_folder(self) -> Path | None:
        """None if nothing is to be kept."""
        if self.root == os.devnull or not (self.root or self.redirects or self.tee):
            return None
        try:
            root = self.root or tempfile.mkdtemp(prefix="torchelastic_")
            os.makedirs(root, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f"{self.run_id}_", dir=root)).absolute()
        except OSError as error:
            raise OptionError(f"cannot keep logs in {error.filename} ({error.strerror}). Change --log-dir") from None


def read_log_settings(given: Namespace, run_id: str) -> LogSettings:
    ranks = given.local_ranks_filter
    if not re.fullmatch(r"(\d+(,\d+)*)?", ranks):
        raise OptionError(f"--local-ranks-filter takes local ranks such as 0,1, not {ranks!r}")
    shown = frozenset(map(int, ranks.split(","))) if ranks else None
    filters = {stream: _words(getattr(given, f"duplicate_{stream}_filters")) for stream in _BITS}
    redirects = _streams("--redirects", given.redirects)
    tee = _streams("--tee", given.tee)
    return LogSettings(given.log_dir, run_id, given.role, redirects, tee, shown, filters)


def _streams(option: str, text: str) -> Streams:
    if re.fullmatch(r"[0-3]", text):
        return Streams({_EVERY_RANK: int(text)})
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise OptionError(f"{option} takes 1 for stdout, 2 for stderr, 3 for both, or by rank 0:1,1:3; not {text!r}")
    return Streams({int(rank): int(bits) for rank, bits in re.findall(r"(\d+):(\d)", text)})


def _words(text: str) -> list[bytes]:
    """Two commas stand for one within a word."""
    return [os.fsencode(word.replace(",,", ",")) for word in re.findall(r"(?:,,|[^,])+", text)]
