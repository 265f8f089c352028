"""The secret by which a job's nodes know each other. Whoever has it can run code as the user."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._launch.logs import state_folder

VARIABLE = "NBDIST_SECRET"
ADVICE = f"Give every node the same {VARIABLE}, such as the output of `openssl rand -hex 32`"

_MIN_CHARACTERS = 16  # whoever records a handshake can try guesses at leisure


def read_secret() -> bytes:
    """Return the secret, from the variable or else from the user's file, which a shared home gives to every node."""
    given = os.environ.get(VARIABLE)
    if given is None:
        return read_home_secret()
    if len(given.strip()) < _MIN_CHARACTERS:
        raise OptionError(f"{VARIABLE} has fewer than {_MIN_CHARACTERS} characters, so it could be guessed. {ADVICE}")
    return os.fsencode(given.strip())


def read_home_secret() -> bytes:
    """Return the secret in the user's file, which is made on first use."""
    path = state_folder() / "secret"
    try:
        if not path.exists():
            _create(path)
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            secret = file.read().strip()
    except OSError as error:
        raise OptionError(f"cannot keep the nodes' secret in {path} ({error.strerror}). {ADVICE}") from None
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise OptionError(f"{path} is not yours alone, so it is no secret. Remove it, or else set {VARIABLE}")
    if len(secret) < _MIN_CHARACTERS:
        raise OptionError(f"{path} is too short for a secret. Remove it, or else set {VARIABLE}")
    return secret


def _create(path: Path) -> None:
    """Write a new secret, unless another node is quicker. A link is whole at once and replaces nothing, also on NFS."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, suffix=".draft") as draft:
        draft.write(secrets.token_hex(32))
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
